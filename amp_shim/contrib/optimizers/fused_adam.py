"""``apex.contrib.optimizers.FusedAdam``."""

from torch.optim.optimizer import ParamsT

from amp_shim.optimizers import fused_adam

__all__ = ["FusedAdam"]


class FusedAdam(fused_adam.FusedAdam):
    """apex's FusedAdam as it was until August 2019. ``use_mt`` has no effect."""

    def __init__(
        self,
        params: ParamsT,
        lr: float = 1e-3,
        bias_correction: bool = True,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        eps_inside_sqrt: bool = False,
        weight_decay: float = 0.0,
        max_grad_norm: float = 0.0,
        amsgrad: bool = False,
        use_mt: bool = False,
        amp_scale_adjustment: float = 1.0,
    ) -> None:
        if amp_scale_adjustment != 1:
            raise NotImplementedError(
                "FusedAdam does not support amp_scale_adjustment. Divide the loss by it instead."
            )
        super().__init__(
            params,
            lr,
            bias_correction,
            betas,
            eps,
            weight_decay=weight_decay,
            amsgrad=amsgrad,
            max_grad_norm=max_grad_norm,
            eps_inside_sqrt=eps_inside_sqrt,
        )

"""The library code that is known to leave gradients, weights and optimizers alone.

These names are the libraries' own. Any call that is neither here nor in the project is unknown.
"""

from __future__ import annotations

import re
import sys

from codemods.torch_api import precision

_PACKAGES = sys.stdlib_module_names | frozenset(
    """PIL albumentations amp_shim apex cv2 h5py imageio librosa loguru matplotlib nltk numpy pandas
    progressbar pycocotools sacrebleu scipy seqeval simplejson skimage sklearn tabulate tensorboardX
    tensorboard_logger termcolor torch torchvision tqdm ujson visdom yacs yaml""".split()
)
#: Parts of other packages that work on data, losses or metrics alone.
_PARTS = re.compile(
    r"timm\.(?:data|loss)\..*|timm\.utils\.(?:\w+\.)?(?:accuracy|AverageMeter|reduce_tensor)"
    r"|transformers\.(?:data\..*|\w+_compute_metrics|\w+_convert_examples_to_features)"
)
#: These run whatever they are given, or whatever a string names.
_RUN_ANYTHING = re.compile(
    r"builtins\.(?:eval|exec|getattr|setattr|map)|(?:concurrent|functools|importlib|multiprocessing"
    r"|operator|threading|torch\.multiprocessing|torch\.hub|types)\..*|argparse\.Namespace"
)
_CLIPS = re.compile(r"(?:torch|apex|amp_shim)\..*\.clip_grad\w*")
_OPTIMIZERS = re.compile(
    r"torch\.optim\.(?!lr_scheduler|swa_utils).*|(?:pytorch_)?transformers\.(?:\w+\.)?Ada\w+"
)
#: These keep, schedule or save an optimizer or a model, and never step or run it.
_KEEPERS = re.compile(
    r"""(?x)
    builtins\.(?:hasattr|id|isinstance|len|print|repr|str|type) | logging\..* | pickle\.dumps?
    | torch\.(?:save|optim\.lr_scheduler\..*|optim\.swa_utils\.SWALR)
    | (?:transformers\.)?(?:pytorch_)?transformers\.(?:optimization\.)?
      (?:get_\w*schedule\w*|\w+Schedule)
    | timm\.scheduler\..* | timm\.(?:utils|models)\.(?:\w+\.)?(?:CheckpointSaver|resume_checkpoint)
    | warmup_scheduler\..* | pytorch_warmup\..* | torchcontrib\.optim\.lr_scheduler\..*
    | ignite\..*\.(?:\w*Checkpoint|\w+Scheduler|PiecewiseLinear|OptimizerParamsHandler)
    | (?:fvcore|detectron2)\..*Checkpointer | wandb\.log
    """
)

BACKWARD_HOOKS = ("register_hook", "register_backward_hook", "register_full_backward_hook")
OPTIMIZER_METHODS = frozenset("add_param_group get_lr load_state_dict state_dict zero_grad".split())
#: Methods that hand out a module's parameters, or the modules that hold them.
PARAMETER_METHODS = frozenset(
    "children modules named_children named_modules named_parameters parameters".split()
)
#: Methods of a module that do not run it.
MODULE_METHODS = PARAMETER_METHODS | frozenset(
    """_load_from_state_dict add_module apply buffers cpu cuda double eval float from_pretrained
    get_input_embeddings get_output_embeddings gradient_checkpointing_enable half init_weights
    load_state_dict named_buffers no_sync no_weight_decay register_buffer register_forward_hook
    register_forward_pre_hook register_parameter requires_grad_ resize_token_embeddings
    save_pretrained share_memory state_dict tie_weights to train zero_grad""".split()
)
#: Methods of loggers, files, progress bars and TensorBoard's writer.
REPORTS = frozenset(
    """add_histogram add_image add_scalar add_scalars add_text debug flush info set_description
    set_postfix set_postfix_str warning write""".split()
)
#: Methods of tensors and of Python's own types. Words that other libraries use for work on
#: gradients, such as ``step``, ``update``, ``clip`` and ``log``, are left out.
HARMLESS_METHODS = (
    (OPTIMIZER_METHODS | MODULE_METHODS | precision.RESHAPES | precision.NEVER_HALF)
    | (precision.LOWERED | precision.PRODUCTS_IN_PLACE | REPORTS)
    | frozenset(
        """abs add_ addcdiv_ addcmul_ append argwhere astype atan bincount ceil clamp clamp_
        clamp_max clamp_min copy_ cos div div_ expand_dims extend fill_ floor fmod get get_last_lr
        index_add_ index_copy_ index_fill_ items kthvalue logsumexp masked_fill masked_fill_ max
        mean median min mul mul_ neg nelement new new_empty new_full new_ones new_tensor new_zeros
        pop relu repeat_interleave roll round scatter scatter_ scatter_add_ set_epoch sigmoid sign
        sin sort sqrt square std sub sub_ tanh topk tril triu type type_as unique values var
        zero_""".split()
    )
    | (precision.FLOAT_ON_CUDA - {"log", "normalize"})
    | frozenset(name for name in dir(str) if name not in ("decode", "encode", "translate"))
) - {"apply"}


def is_clip(name: str) -> bool:
    return bool(_CLIPS.fullmatch(name))


def is_optimizer(name: str) -> bool:
    return bool(_OPTIMIZERS.fullmatch(name))


def only_keeps(name: str) -> bool:
    return bool(_KEEPERS.fullmatch(name))


def is_known(name: str) -> bool:
    """Whether we know what a library function, or a method of what it returns, does."""
    is_listed = name.partition(".")[0] in _PACKAGES and not _RUN_ANYTHING.fullmatch(name)
    return is_listed or bool(_PARTS.fullmatch(name)) or only_keeps(name)


def is_class(name: str) -> bool:
    return name.rpartition(".")[2][:1].isupper()

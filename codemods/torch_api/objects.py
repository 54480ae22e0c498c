"""Library calls that hand back an object that they were given."""

from __future__ import annotations

_PARALLEL = ("DataParallel", "DistributedDataParallel")
#: By the last part of the library's name: calls whose result stands for their first argument.
MODULE_WRAPPERS = frozenset(
    {*_PARALLEL, "compile", "convert_sync_batchnorm", "convert_syncbn_model", "convert_model"}
)
#: Methods of a module or a tensor that return it, or the same thing elsewhere.
FLUENT_METHODS = frozenset("cpu cuda double eval float half requires_grad_ to train".split())

#: Modules whose members are all alike, so that it does not matter which one ``getattr`` picks.
MODULES_OF_ONE_KIND = frozenset({"torch.optim", "torch.optim.lr_scheduler", "torchvision.models"})

#: For each function, the position of the argument that it returns or copies.
RETURNS_ARGUMENT = {"copy.copy": 0, "copy.deepcopy": 0, "typing.cast": 1, "torch.jit.script": 0}
#: Likewise, for functions whose result has the same items.
SAME_ITEMS = {
    **{f"builtins.{name}": 0 for name in "dict iter list reversed set sorted tuple".split()},
    **{f"torch.nn.{name}": 0 for name in ("ModuleDict", "ModuleList")},
    **dict.fromkeys(["collections.OrderedDict", "tqdm.tqdm", "tqdm.auto.tqdm"], 0),
    "builtins.filter": 1,
}
#: Methods that put their last argument into a container, and those that put in its items.
ADDS_ITEM = frozenset("add add_module append appendleft insert setdefault".split())
ADDS_ITEMS = frozenset({"extend", "update"})

#: Methods that tensors, modules, optimizers or containers have. A call of one on an unknown object
#: may reach the project's method of that name, but is not counted among that method's callers.
COMMON_METHODS = frozenset(
    """add append backward close copy cpu cuda eval extend float format forward get half info items
    join keys load load_state_dict mean parameters pop read reset split state_dict step sum to train
    update values write zero_grad""".split()
)

from collections.abc import Callable, Sequence
from typing import Any, Literal, final

from torch import Tensor

__version__: str
FORMAT_KEY: str
FORMAT_VERSION: int
MOMENTUM: str
ROW_MOMENT: str
GRAFT: str  # a row for each matrix: second moment, steps, average size of the updates
GRADIENT_MEAN_SQUARE: str  # no state: what the graft needs beside finished directions
MASTER: str
REMAINDER: str
ROUNDING_COUNTER: str
CODES: str  # an 8-bit moment is two entries: its name with this suffix, and with the next
SCALES: str
BLOCK: int
STATE_NAMES: list[str]  # every entry that any options can ask for
COUNTERS: list[str]
MOST_SKIPS_IN_A_ROW: int
NORMUON_EPS: float
GRAFT_AVERAGING: float
GRAFT_GROWTH: float
GRAFT_MIN_DAMPING: float
GRAFT_SIGNAL: float
GRAFT_SLACK: float

@final
class Geometry:
    transposed: bool
    view: tuple[int, int, int, int]  # count, repeats, period, columns
    parts: list[tuple[int, int, float]]  # start and size within the period, scale

@final
class StateEntry:
    """One tensor of a parameter's state."""

    name: str
    shape: list[int]
    dtype: str
    # "graft" has `first_graft_row` in every row.
    # "seed" is `rounding_seed` of the parameter's position in its optimizer.
    initial: Literal["zeros", "parameter", "graft", "seed"]
    # "per_row" and "per_matrix" are whole on every rank, and each matrix's owner updates its part.
    # "per_block" is sharded like the parameter's first axis.
    sharding: Literal["like_parameter", "replicated", "per_row", "per_matrix", "per_block"]
    essential: bool  # whether every saved state has it

@final
class Options:
    """A group's checked options. Each is an attribute; types are given by name."""

    def __new__(cls, group: dict[str, Any]) -> Options: ...
    def __getattr__(self, name: str) -> Any: ...
    @staticmethod
    def defaults() -> list[tuple[str, Any]]: ...
    @staticmethod
    def mistaken_name(key: str) -> str | None: ...
    def norm_eps(self) -> float: ...
    def gradient_limit(self, parameter: str) -> float: ...
    # Without `blocks`, moments that would be int8 are bfloat16.
    def moment_dtype(self, shape: Sequence[int], dtype_name: str, blocks: bool = True) -> str: ...
    def state_schema(
        self, shape: Sequence[int], dtype_name: str, blocks: bool = True
    ) -> list[StateEntry]: ...
    def geometry(self, shape: Sequence[int]) -> Geometry: ...
    def coefficient_table(self) -> tuple[float, list[tuple[float, float, float]]]: ...
    def rational(self) -> tuple[str, float, list[tuple[float, float]]] | None: ...
    def runs(
        self, short: int, long: int, fast_float16: bool
    ) -> list[tuple[str, float, float, list[tuple[int, int, int, float, float, float, float]]]]: ...
    def scratch_bytes(self, shape: Sequence[int], state: str, working: str) -> int: ...
    def batches(self, members: list[tuple[int, int, bool]]) -> list[tuple[list[int], int]]: ...

@final
class Tensors:
    def __new__(cls, tensors: list[Tensor], role: str, label: Callable[[int], str]) -> Tensors: ...

@final
class Jobs:
    """`offsets` says where each shard or block starts in its parameter. Empty means zeros."""

    @staticmethod
    def step(
        options: Options,
        gradients: Tensors,
        parameters: Tensors,
        state: dict[str, Tensors],
        offsets: Sequence[int],
    ) -> Jobs: ...
    # Muon in three parts. The first and the last take any blocks of the parameters.
    @staticmethod
    def accumulate(
        options: Options,
        dtype_name: str,
        gradients: Tensors,
        directions: Tensors | None,
        state: dict[str, Tensors],
        offsets: Sequence[int],
    ) -> Jobs: ...
    @staticmethod
    def orthogonalize(
        options: Options, directions: Tensors, updates: Tensors, state: dict[str, Tensors]
    ) -> Jobs: ...
    @staticmethod
    def apply(
        options: Options,
        updates: Tensors,
        parameters: Tensors,
        state: dict[str, Tensors],
        offsets: Sequence[int],
    ) -> Jobs: ...

@final
class Prepared:
    """A step that has passed its checks and holds its memory. It runs once."""

    def run(self) -> list[tuple[float, float]]: ...  # ‖ΔW‖² and ‖W‖² for each list, or zeros

@final
class Cpu:
    instruction_set: str
    scratch_bytes: int
    @staticmethod
    def instruction_sets() -> list[str]: ...
    def prepare(self, lists: list[Jobs], measure: bool, threads: int) -> Prepared: ...

@final
class Sharding:
    def __new__(
        cls,
        shape: Sequence[int],
        placements: Sequence[tuple[int, int, int]],  # axis, parts, split factor
        mesh_indices: Sequence[int],
    ) -> Sharding: ...
    def local_shape(self, rank: int) -> list[int]: ...
    def first_index(self, rank: int) -> int: ...  # row-major, in the whole parameter

@final
class Block:
    holder: int
    first_index: int
    shape: tuple[int, ...]
    local: tuple[slice, ...]  # in the holder's shard
    within: tuple[slice, ...]  # in the task

@final
class Task:
    parameter: int
    owner: int
    shape: tuple[int, ...]
    count: int
    rows: slice
    blocks: tuple[Block, ...]  # all of them on the owner, and elsewhere the rank's own

@final
class Plan:
    loads: list[float]
    lockstep_load: float
    round_count: int
    traffic: list[tuple[int, int]]
    room: tuple[int, int]  # the elements that a rank may own, and hold, in a round
    def __new__(
        cls, given: list[tuple[Options, Sharding]], state: str, offloaded: bool = False
    ) -> Plan: ...
    # By holder and owner. None if nothing travels between any ranks in that round.
    def message_sizes(self, round: int, pairs: list[tuple[int, int]]) -> list[int] | None: ...
    def local_tasks(self, rank: int) -> list[Task]: ...
    def rounds(self, rank: int) -> list[list[Task]]: ...

def first_graft_row(momentum: float, has_momentum: bool) -> list[float]: ...
def rounding_seed(position: int) -> int: ...
def task_options(options: Options, count: int) -> Options: ...
def update_dtype(options: Options, state: str) -> str: ...
def amax(lists: list[Tensors], threads: int) -> list[list[float]]: ...
def check_checkpoint(
    live: list[tuple[Options, list[tuple[str | None, Sequence[int]]]]],
    saved: list[tuple[dict[str, Any], list[tuple[str | None, dict[str, Sequence[int] | None]]]]],
    keep_execution_options: bool,
) -> list[list[str]]: ...
def select_instances(objects: list[Any], is_wanted: Callable[[type], bool]) -> list[Any]: ...
def sort_active(params: list[Tensor]) -> list[tuple[list[Tensor], list[Tensor]]]: ...
def find_irregular(
    params: list[Tensor],
    grads: list[Tensor],
    states: list[list[Tensor]],
    step_counts: list[Tensor] | None,
) -> list[int]: ...
def is_dense(shape: Sequence[int], strides: Sequence[int]) -> bool: ...
def may_overlap_itself(shape: Sequence[int], strides: Sequence[int]) -> bool: ...
def find_overlap(
    tensors: list[tuple[int, int, Sequence[int], Sequence[int]]],
) -> tuple[int, int] | None: ...

class RoutingError(ValueError):
    """A model cannot be routed as asked, or an optimizer does not train it as it should."""

@final
class Route:
    """Where one parameter goes, and why.

    Attributes:
        name: Its first name in the model.
        names: All of its names, which are several if it is tied.
        algorithm: `"muon"` or `"adamw"`.
        decay: Whether it gets weight decay.
        numel: The number of its elements.
        matrices: The rows and columns of each matrix that Muon orthogonalises.
        reason: The rule or override that decided.
    """

    id: int
    name: str
    names: list[str]
    algorithm: str
    decay: bool
    numel: int
    matrices: list[tuple[int, int]]
    reason: str

@final
class Decisions:
    def routes(self) -> list[Route]: ...
    # name, geometry options, positions of the overrides with options, positions of the routes
    def groups(self) -> list[tuple[str, dict[str, Any], list[int], list[int]]]: ...
    def numel(self) -> dict[str, int]: ...
    def advice(self) -> str | None: ...
    def summary(self) -> dict[str, Any]: ...

def route(
    # id, name, shape, role, layout, whether the model exempts it from decay, element size
    parameters: Sequence[tuple[int, str, Sequence[int], str, object, bool, int]],
    overrides: Sequence[object],
    per_head: bool,
) -> Decisions: ...
def audit(
    model: Sequence[tuple[int, str, bool]],
    groups: Sequence[tuple[str | None, bool, Sequence[tuple[int, Sequence[str]]]]],
) -> list[str]: ...

import enum

class Tier(enum.Enum):
    hopper = 0
    portable = 1
    reference = 2

class DType(enum.Enum):
    bfloat16 = 0
    float16 = 1
    float32 = 2

class Kind(enum.Enum):
    linear = 0
    gate_up = 1
    gate_up_grad = 2
    live = 3
    softmax = 4

class Shared(enum.Enum):
    none = 0
    a = 1
    b = 2

class Masking(enum.Enum):
    none = 0
    operand = 1
    term = 2

class Tile:
    m: int
    n: int
    pingpong: bool
    masking: Masking

class Shape:
    def __init__(
        self,
        m: int,
        n: int,
        k: int,
        terms: int = 1,
        transposed_b: bool = False,
        float_out: bool = False,
    ) -> None: ...

class Grid:
    splits: int
    shared: Shared

class Plan:
    tile: int
    blocks: int
    microseconds: float
    grids: list[Grid]
    def tiles_of(self, block: int, /) -> list[tuple[int, int, int, int, int]]: ...

class Costs:
    """It has a float for each constant of csrc/gemm/cost.h."""

def build_info() -> dict[str, str]: ...
def choose_tier(capability: int, dtype: DType | None, /) -> tuple[Tier, str]: ...
def limit_tier(fastest: Tier, /) -> Tier: ...
def calls_on(tier: Tier, /) -> int: ...
def tiles(kind: Kind, /) -> list[Tile]: ...
def plan(kind: Kind, shapes: list[Shape], sm_count: int, /) -> Plan: ...
def estimate(
    kind: Kind,
    shapes: list[Shape],
    sm_count: int,
    costs: Costs,
    tile: int,
    shared: Shared,
    splits: int,
    /,
) -> float: ...
def next_launch_size(shapes: list[Shape], sm_count: int, frees_memory: bool, /) -> int: ...
def constrain(
    kind: Kind,
    tile: int | None = None,
    shared: Shared | None = None,
    splits: int | None = None,
    band: int | None = None,
    products: int | None = None,
) -> None: ...

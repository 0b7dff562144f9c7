import enum
from collections.abc import Sequence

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
    dynamic = 3
    softmax = 4
    grouped_linear = 5
    grouped_gate_up = 6
    grouped_gate_up_grad = 7

class Multicast(enum.Enum):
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
        groups: int = 0,
    ) -> None: ...

class Grid:
    splits: int
    multicast: Multicast

class Plan:
    tile: int
    blocks: int
    microseconds: float
    grids: list[Grid]
    def tiles_of(self, block: int, /) -> list[tuple[int, int, int, int, int]]: ...

class ExplainedInput:
    def __init__(
        self,
        address: int,
        sizes: Sequence[int],
        strides: Sequence[int],
        dtype: DType,
        gradient_dtype: DType,
        /,
    ) -> None: ...

class Launch:
    kind: Kind
    plan: Plan
    names: list[str]
    shapes: list[Shape]

class Costs:
    """It has a float for each constant of csrc/gemm/sm90/cost.h."""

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
    multicast: Multicast,
    splits: int,
    /,
) -> float: ...
def explain_gated_mlp(
    x: ExplainedInput, w1: ExplainedInput, w2: ExplainedInput, w3: ExplainedInput, sm_count: int, /
) -> list[Launch]: ...
def constrain(
    kind: Kind,
    tile: int | None = None,
    multicast: Multicast | None = None,
    splits: int | None = None,
    group: int | None = None,
    products: int | None = None,
) -> None: ...

"""What Python tells the native kernels: records of 8-byte fields, which both sides read from these classes.

A tile is a block of rows with the features first, (features, rows). Fields that end in `_at` are offsets, in
numbers, into a thread's working memory unless they say otherwise.
"""

import math
import struct
from array import array
from collections.abc import Iterable
from functools import cache
from typing import Annotated, Any, NamedTuple

Numbers = Annotated[int, "numbers"]
"""The address of numbers of the kernel's floating type, or 0."""


class Run(NamedTuple):
    """Neighbouring terms that meet neighbouring columns of a layer's weight, and add to one projection."""

    terms_at: int  # in the tile of terms
    columns: int  # how many it has
    is_weighted: int  # if not, each of its weights is 1
    column: int  # the first one
    projection_at: int  # in the tile of projections
    is_kept: int  # whether the backward pass needs that projection
    adds: int  # whether something before it has added to the projection
    shares: int  # whether an earlier run has the same terms


class Spline(NamedTuple):
    """A spline that touches only the weights of its live pieces."""

    terms_at: int  # in the tile of terms, which has its first live member and then its pieces
    column: int  # its first one in the weight
    members: int
    pieces: int  # a multiple of 4
    pitch: int  # from one feature's packed weights to the next one's
    packed_at: int  # its weights as (in, members, out), with room for `pieces` more members on each side
    gradient_at: int  # theirs, in the same form


class Layer(NamedTuple):
    """One layer. Its first fields are the addresses of entries, or 0 where the layer needs none."""

    expand_activation: int
    contract_activation: int
    expand: int
    contract: int
    combine: int
    separate: int
    n_in: int
    n_out: int
    columns: int  # of the weight
    centres: int  # whether the normalisation subtracts the mean
    epsilon: float  # of the normalisation; 0 for none
    runs: int  # the address of `Run`s, of which there is at least one
    run_count: int
    splines: int  # the address of `Spline`s
    spline_count: int
    saved_at: int  # its normalised input and then the normalisation's scale, in a tile's saved memory
    weight_at: int  # these four are in the network's gradient
    bias_at: int
    inner_at: int
    end_at: int
    # In training, a first layer may have more inputs after those, which have its first term alone. Their terms,
    # weights and learned parameters each follow the others'.
    simple: int
    simple_terms_at: int
    simple_inner_at: int
    expand_simple: int
    contract_simple: int


class Network(NamedTuple):
    """A list of layers. Its first fields are the addresses of the entries of those names, or 0 where it needs none."""

    forward_tile: int
    multiply: int
    normalise: int
    backward_tile: int
    pack_splines: int
    unpack_splines: int
    spline_forward: int
    spline_backward: int
    null: Numbers  # always 0
    one: Numbers  # points to a 1
    layers: int  # the address of `Layer`s
    depth: int
    saved: int  # how many numbers one tile saves for the backward pass
    size: int  # of the gradient
    work: int  # how many numbers one thread needs. The splines' packed weights come first
    input_at: int
    output_at: int  # the outputs, and then their gradient
    spare_at: int
    active_at: int
    terms_at: int
    projections_at: int
    across_at: int  # a spline layer's outputs or their gradient, with the rows first
    saved_at: int
    sums_at: int  # the gradient
    dx_at: int  # `output_at` or `spare_at`


class Tensors(NamedTuple):
    """One layer's parameters, or their gradients."""

    weight: Numbers
    bias: Numbers
    inner: Numbers


class Pass(NamedTuple):
    """A forward or backward pass over the rows from `start` to `stop`.

    The `Tensors` of each layer follow it in memory, and in a backward pass then those of the gradients.
    """

    begun: int  # how many parts the threads have taken
    ended: int
    start: int
    stop: int
    parts: int
    network: int
    work: Numbers
    learns: int  # whether any parameter needs its gradient
    dx: Numbers  # or 0, if x needs none
    y: Numbers  # in a backward pass, its gradient
    saved: Numbers
    x: Numbers


class Expansion(NamedTuple):
    """The terms of x, (rows, width), into e, (rows, size, width); or with `dx`, from their gradient in e."""

    begun: int  # how many bands of tiles the threads have taken
    threads: int  # how many have joined
    entry: int  # the address of the terms' `expand` or `contract`
    rows: int
    width: int
    size: int
    features: int  # of a tile
    transposes: int  # whether a tile's features are columns of x, or else rows
    band: int  # how many rows a thread takes at a time
    x: Numbers
    e: Numbers
    inner: Numbers
    dx: Numbers
    d_inner: Numbers
    work: Numbers


class Member(NamedTuple):
    """A network in training. Its numbers have one for each parameter, in the order of the network's gradient."""

    network: int
    work: Numbers
    parameters: int  # the address of `Tensors` that point into `weights`
    averages: int  # and of those that point into `average`
    weights: Numbers
    average: Numbers
    first: Numbers
    second: Numbers
    scales: Numbers
    rates: Numbers
    decays: Numbers
    l1: Numbers
    l2: Numbers  # twice the penalty's factor
    totals: Numbers  # three: see `Rule`


class Rule(NamedTuple):
    """An optimiser. It keeps running means of the gradient, of its square, and of the weights.

    A step gives the new value the share 1 / total of each, where total = decay * total + increment. The first
    mean is that of gain * gradient. The weights then move against first / (adaptive * sqrt(second) + epsilon).
    """

    first_decay: float = 0.0
    first_increment: float = 1.0
    second_decay: float = 0.0
    second_increment: float = 1.0
    average_decay: float = 0.0
    average_increment: float = 1.0
    gain: float = 1.0
    adaptive: float = 1.0
    epsilon: float = 1e-8
    clip: float = math.inf  # the largest norm of the gradient


TINY = 1e-30
"""Added to each square. Processors are slow on the subnormal moments of dead units, and on the root of 0."""


class Order(NamedTuple):
    """The rows that one member trains or is measured on."""

    numbers: int  # the address of 64-bit row numbers
    length: int
    loss: int  # the address of a float64, which gains the weighted sum of the rows' losses


class Epoch(NamedTuple):
    """The steps from `start` to `stop` of every member. Each one's `Order` follows it in memory."""

    begun: int  # how many members the threads have taken
    start: int
    stop: int
    batch: int
    members: int  # the address of `Member`s
    networks: int
    rule: int  # the address of a `Rule`; 0 only measures the loss of the averaged weights
    rate: float
    loss: int  # the address of the loss's entry
    levels: Numbers  # the loss's setting for each output
    x: Numbers
    y: Numbers  # or 0, where there are classes
    classes: int  # the address of 64-bit class numbers
    weights: Numbers


class Share(NamedTuple):
    """One network of a blend."""

    network: int
    parameters: int  # the address of its `Tensors`
    work_at: int
    share: float


class Blend(NamedTuple):
    """y is the weighted sum of networks' outputs for the scaled x."""

    begun: int  # how many tiles the threads have taken
    threads: int  # how many have joined
    rows: int
    x: Numbers
    y: Numbers
    work: Numbers
    n_in: int
    n_out: int
    scale: int  # the address of the `expand` of a basis with one term
    settings: Numbers  # its learned parameters
    shares: int  # the address of `Share`s
    networks: int
    work_size: int  # of one thread


class Projection(NamedTuple):
    """One side of a recurrent layer: its input's, or its state's."""

    width: int
    terms_at: int  # (rows, size * width), with each row padded to whole vectors
    sums_at: int  # (rows, gates * the layer's width), or their gradient
    dw_at: int  # the gradients of both sides end the working memory
    db_at: int
    d_inner_at: int


class Recurrence(NamedTuple):
    """A recurrent layer, for one shape of input. Its rows are the steps' batches, one after another."""

    cell: int  # its place in `CELLS`
    gates: int
    keeps: int  # how many states each row keeps for the backward pass
    directions: int
    width: int
    steps: int
    batch: int
    rows: int
    group: int  # the most sequences that take a step together
    most_held: int  # rows of a `Projection`'s terms and sums
    size: int  # how many values the terms give for each element
    learned: int
    expand: int
    contract: int
    projections: int  # the address of two `Projection`s
    inputs_at: int
    spare_at: int
    tile_at: int
    work: int  # how many numbers one thread needs


class Steps(NamedTuple):
    """A pass over the steps from `start` to `stop`. In a backward pass, y and the states are their gradients.

    The `Tensors` of the two sides follow it in memory, and in a backward pass then those of their gradients.
    """

    begun: int  # how many parts the threads have taken
    ended: int
    start: int
    stop: int
    parts: int
    layer: int  # the address of a `Recurrence`
    work: Numbers
    learns: int  # whether a weight or a bias needs its gradient
    starts: int  # the address of each step's first row and then the end, if the sequence is packed
    x: Numbers
    dx: Numbers
    y: Numbers
    gates: Numbers
    kept: Numbers
    first_h: Numbers  # or 0, for zeros
    first_c: Numbers
    h: Numbers  # the states, which each step updates
    c: Numbers


class Phase(NamedTuple):
    """The pixels of a tensor that share their place within a stride, as a tensor of their own."""

    start: int  # its first element
    depth: int
    height: int
    width: int
    image_step: int
    pitch: int  # from one channel to the next
    depth_step: int
    height_step: int
    step: int
    first_tap: int  # in a target, its share of the `Convolution`'s taps
    taps: int


class Convolution(NamedTuple):
    """One pass of a convolution, for one shape of input. Its first fields are the addresses of the terms' entries."""

    expand: int
    contract: int
    null: Numbers  # always 0
    size: int  # how many values the terms give for each element
    groups: int
    bundle: int  # groups that are taken together; more than one only if `n_in` is 1
    n_in: int  # of one group
    n_out: int
    x_pitch: int  # from one channel to the next
    y_pitch: int
    batch: int
    depth: int  # these three are the grid's
    height: int
    width: int
    tiles: int  # of the whole grid
    span: int  # the most tiles that the planes serve at once
    lead: int  # points that the planes hold before those
    halo: int  # and before and after them together
    sources: int  # the address of `Phase`s
    source_count: int
    targets: int
    target_count: int
    outputs: int  # one group's weights are (outputs, taps)
    taps: int
    offsets: int  # the address of a 64-bit place in the planes for each tap
    pitch: int  # the planes are (phases, terms, channels, points), with these three strides from the inside
    term_pitch: int
    phase_pitch: int
    marks_at: int  # in a phase, a plane that is 1 at each pixel; only the backward pass fills it
    inputs_at: int  # a tile's mask comes before it, and its gradient after it
    terms_at: int
    planes_at: int
    work: int  # how many numbers one thread needs
    bias_at: int  # these two are in a thread's gradients, after those of the weights
    inner_at: int
    sums: int  # how many those are


class Sweep(NamedTuple):
    """A pass of a convolution over the tiles from `start` to `stop`, which are counted bundle after bundle."""

    begun: int  # how many parts the threads have taken
    start: int
    stop: int
    parts: int
    convolution: int
    work: Numbers
    contracts: int  # whether x or a learned parameter needs its gradient
    learns: int  # whether the weight does
    x: Numbers
    y: Numbers  # in a backward pass, its gradient
    weight: Numbers
    bias: Numbers
    inner: Numbers
    dx: Numbers
    sums: Numbers  # each part's gradients


@cache
def layout(kind: type) -> struct.Struct:
    return struct.Struct("".join("d" if field is float else "q" for field in kind.__annotations__.values()))


def packed(records: Iterable[Any]) -> "array[int]":
    """Records, one after another, in memory that starts at `address(...)`."""
    memory = array("q")
    for record in records:
        memory.frombytes(layout(record.__class__).pack(*record))
    return memory


def address(memory: "array[Any]") -> int:
    return memory.buffer_info()[0]

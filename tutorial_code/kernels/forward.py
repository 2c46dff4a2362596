"""A Llama forward pass, one job at a time. `models/llama.py` is the same model in PyTorch."""

from typing import Any, NamedTuple

from numba import njit, types
from numba.extending import intrinsic

from . import plan
from .attention import attend
from .compiling import kernel
from .lanes import LANES
from .matmul import matmul
from .rowwise import add, copy, gate, rms_norm, rope_cos_sin, rotate, widen
from .slot_mapping import POSITION, ROW_START, SlotMapping
from .weights import Array, Matrices


class Sizes(NamedTuple):
    C: int
    H: int
    Hkv: int
    D: int
    eps: float
    rope_gain: float


class Weights(NamedTuple):
    embed: Array  # [V, C]
    qkv: Matrices
    out: Matrices
    gate_up: Matrices
    down: Matrices
    head: Matrices  # as if for one layer
    norms: Array  # [2 * layers + 1, C]: before each attention and each MLP, and the last
    head_norms: Array  # [layers, 2, D] for queries and keys, or [0, 2, D] if there are none
    frequency: Array  # [D / 2]
    windows: Array  # [layers]: how many last keys a token sees


class Work(NamedTuple):
    """What a pass reads and writes. The first dimension is the N tokens, where none is named."""

    ids: Array
    kept: Array  # [kept]: the tokens that need logits
    cos: Array
    sin: Array
    x: Array  # the residual stream
    normed: Array
    qkv: Array
    attended: Array
    gate_up: Array
    gated: Array
    logits: Array  # [kept, V]
    scores: Array  # [threads, H / Hkv, S]


@kernel
def run_job(
    job: Array, thread: int, s: Sizes, w: Weights, work: Work, mapping: SlotMapping
) -> None:
    stage, layer = job[plan.STAGE], job[plan.LAYER]
    if stage == plan.QKV:
        linear(work.normed, w.qkv, work.qkv, job)
    elif stage == plan.OUT:
        linear(work.attended, w.out, work.x, job)
    elif stage == plan.GATE_UP:
        linear(work.normed, w.gate_up, work.gate_up, job)
    elif stage == plan.DOWN:
        linear(work.gated, w.down, work.x, job)
    elif stage == plan.HEAD:
        linear(work.normed, w.head, work.logits, job)
    else:
        for n in range(job[plan.FIRST_TOKEN], job[plan.END_TOKEN]):
            if stage == plan.EMBED:
                widen(w.embed[work.ids[n]], work.x[n])
                position = mapping.tokens[n, POSITION]
                rope_cos_sin(position, w.frequency, s.rope_gain, work.cos[n], work.sin[n])
            elif stage == plan.ATTENTION_NORM:
                rms_norm(work.x[n], w.norms[2 * layer], s.C, s.eps, work.normed[n])
            elif stage == plan.STORE:
                rotate_heads(work.qkv[n], layer, s, w.head_norms, work.cos[n], work.sin[n])
                store_keys(work.qkv[n], layer, s, mapping, n)
            elif stage == plan.ATTEND:
                head, window = job[plan.FIRST_PART], w.windows[layer]
                keys, values = head_memory(mapping, layer, head)
                start, length = mapping.tokens[n, ROW_START], mapping.tokens[n, POSITION] + 1
                seen = mapping.slots[start + max(length - window, 0) : start + length]
                width = s.H // s.Hkv * s.D
                first, end = head * width, (head + 1) * width
                q, y = work.qkv[n][first:end], work.attended[n][first:end]
                attend(q, keys, values, seen, s.D, work.scores[thread], y)
            elif stage == plan.MLP_NORM:
                rms_norm(work.x[n], w.norms[2 * layer + 1], s.C, s.eps, work.normed[n])
            elif stage == plan.GATE:
                gate(work.gate_up[n], work.gated[n])
            elif stage == plan.LAST_NORM:
                rms_norm(work.x[work.kept[n]], w.norms[-1], s.C, s.eps, work.normed[n])


@kernel
def linear(x: Array, matrices: Matrices, y: Array, job: Array) -> None:
    """One job's share of a linear layer."""
    layer, first, end = job[plan.LAYER], job[plan.FIRST_PART], job[plan.END_PART]
    rows = slice(job[plan.FIRST_TOKEN], job[plan.END_TOKEN])
    bias = matrices.bias[layer][first * LANES : end * LANES]
    for n in range(rows.start, rows.stop):
        if job[plan.STAGE] in (plan.OUT, plan.DOWN):  # these add to the residual stream
            add(bias, y[n][first * LANES :])
        else:
            copy(bias, y[n][first * LANES :])
    codes, scales, minimums, _ = matrices
    matmul(x[rows], codes, scales, minimums, layer, y[rows], first, end)


@kernel
def rotate_heads(qkv: Array, layer: int, s: Sizes, norms: Array, cos: Array, sin: Array) -> None:
    """RoPE on one token's queries and keys, after Qwen3's norm of each head."""
    for h in range(s.H + s.Hkv):
        head = qkv[h * s.D : (h + 1) * s.D]
        if len(norms):
            rms_norm(head, norms[layer, 0 if h < s.H else 1], s.D, s.eps, head)
        rotate(head, cos, sin)


@kernel
def store_keys(qkv: Array, layer: int, s: Sizes, mapping: SlotMapping, n: int) -> None:
    slot = mapping.slots[mapping.tokens[n, ROW_START] + mapping.tokens[n, POSITION]]
    for head in range(s.Hkv):
        keys, values = head_memory(mapping, layer, head)
        copy(qkv[(s.H + head) * s.D :][: s.D], keys[slot:])
        copy(qkv[(s.H + s.Hkv + head) * s.D :][: s.D], values[slot:])


@njit(inline="always")  # inlined, as a kernel cannot return an array
def head_memory(mapping: SlotMapping, layer: int, head: int) -> tuple[Array, Array]:
    """The keys and the values of a layer, as flat arrays that start at this head."""
    size, skip = mapping.size, head * mapping.head_stride
    keys = floats_at(mapping.addresses[layer, 0], size)
    values = floats_at(mapping.addresses[layer, 1], size)
    return keys[skip:], values[skip:]


@intrinsic
def floats_at(_: Any, address: Any, size: Any) -> Any:
    """The float32 array of this size that lies at this address."""
    kind = types.float32[::1]

    def code(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        array, four = context.make_array(kind)(context, builder), values[1].type(4)
        data = builder.inttoptr(values[0], array.data.type)
        layout = {"shape": [values[1]], "strides": [four], "itemsize": four}
        context.populate_array(array, data=data, meminfo=None, **layout)
        return array._getvalue()

    return kind(types.uintp, types.intp), code

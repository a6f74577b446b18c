"""Which kernel makes attention's forward pass."""

from numbaformer.kernels.cpu.attention import forward, int16_prefill
from numbaformer.kernels.cpu.attention.decode import attend_once
from numbaformer.kernels.cpu.attention.int16_cache import in_float32
from numbaformer.kernels.cpu.simd.int16 import HAS_PAIR_DOT
from numbaformer.kernels.protocol import Attention, Backend, Buffer, with_keys_gathered


def attention(backend: Backend, problem: Attention, out: Buffer, log_sum_exp: Buffer | None) -> None:
    if problem.query_spans.longest == 1 and problem.dropout is None:
        attend_once(problem, out, log_sum_exp)
    elif problem.is_int16 and HAS_PAIR_DOT and problem.distance_bias is None:
        int16_prefill.attention(problem, out)
    elif problem.is_int16:
        forward.attention(in_float32(problem), out, log_sum_exp)
    else:
        forward.attention(with_keys_gathered(backend, problem), out, log_sum_exp)

"""SGLang's own launcher, with torch in place of the kernels that a CPU lacks.

The processes that SGLang spawns import this file again, so they get the stand-ins too.
"""

import os
import sys
import types

import torch


class _NoKernels(types.ModuleType):
    """SGLang imports its kernels even where it calls none of them."""

    __path__ = ()

    def __getattr__(self, name):
        if name.startswith("__"):
            raise AttributeError(name)

        def missing(*args, **kwargs):
            raise NotImplementedError(f"there is no stand-in for sgl_kernel.{name}")

        return missing


def _pages(indices, page_size):
    return indices[::page_size] // page_size


def _to_host(src_ptrs, dst_ptrs, src_indices, dst_indices, page_size):
    """A host tensor is by page and then by layer. `src_ptrs` has each one's layers in turn."""
    layers = len(src_ptrs) // len(dst_ptrs)
    for number, source in enumerate(src_ptrs):
        host = dst_ptrs[number // layers][:, number % layers]
        rows = source[src_indices].view(host.dtype)
        host[_pages(dst_indices, page_size)] = rows.reshape(-1, *host.shape[1:])


def _to_device(src_ptrs, dst_ptrs, src_indices, dst_indices, layer_id, page_size):
    for host, target in zip(src_ptrs, dst_ptrs, strict=True):
        rows = host[_pages(src_indices, page_size), layer_id].view(target.dtype)
        target[dst_indices] = rows.reshape(-1, *target.shape[1:])


def _convolve(inputs, weight, bias, state):
    """Goes on from `state`, and leaves the last inputs in it. All are by channel, then by token."""
    joined = torch.cat([state.to(inputs.dtype), inputs], dim=1)
    state.copy_(joined[:, -state.shape[1] :])
    return torch.nn.functional.conv1d(joined, weight[:, None], bias, groups=len(weight))


def _convolve_prompts(x, weight, bias, *, conv_states, cache_indices, has_initial_state, **rest):
    assert rest["activation"] is None
    conv_states[cache_indices[~has_initial_state]] = 0
    prompts = zip(x.split(rest["seq_lens_cpu"], dim=1), cache_indices.tolist(), strict=True)
    return torch.cat([_convolve(each, weight, bias, conv_states[at]) for each, at in prompts], 1)


def _convolve_tokens(x, conv_state, weight, bias=None, *, conv_state_indices, **rest):
    assert rest["activation"] is None
    tokens = zip(x[:, :, None], conv_state_indices.tolist(), strict=True)
    return torch.cat([_convolve(each, weight, bias, conv_state[at]).T for each, at in tokens])


def _unpinned(make):
    return lambda *args, pin_memory=False, **kwargs: make(*args, **kwargs)


def _stand_in():
    os.environ["SGLANG_USE_CPU_ENGINE"] = "1"
    # SGLang wants cores for each rank, and binds none without its kernels.
    os.environ["SGLANG_CPU_OMP_THREADS_BIND"] = "0|0"
    for name in ("sgl_kernel", "sgl_kernel.mamba"):
        sys.modules[name] = _NoKernels(name)
    for name in ("fused_gdn_gating_cpu", "fused_sigmoid_gating_delta_rule_update_cpu"):
        setattr(torch.ops.sgl_kernel, name, getattr(sys.modules["sgl_kernel"], name))
    torch.cpu.Stream.synchronize = lambda stream: None

    from sglang.srt.layers.attention.mamba import causal_conv1d
    from sglang.srt.mem_cache.pool_host import common, dsa, mamba, mha, mla
    from sglang.srt.models.deepseek_common import attention_backend_handler as latent

    torch.tensor, torch.zeros = _unpinned(torch.tensor), _unpinned(torch.zeros)
    torch.Tensor.pin_memory = lambda tensor: tensor
    common._cuda_host_register = lambda *args, **kwargs: None
    for pool in (dsa, mamba, mha, mla):
        pool.transfer_kv_all_layer_direct_lf_pf = _to_host
        pool.transfer_kv_per_layer_direct_pf_lf = _to_device
    causal_conv1d._causal_conv1d_fn_triton = _convolve_prompts
    causal_conv1d._causal_conv1d_update_triton = _convolve_tokens
    # Torch's attention reads its keys from the pool, so it cannot take MLA's expanded heads.
    latent.AttentionBackendRegistry.register("torch_native", latent._dispatch_mla_subtype)


_stand_in()

if __name__ == "__main__":
    from sglang.launch_server import run_server
    from sglang.srt.server_args import prepare_server_args

    run_server(prepare_server_args(sys.argv[1:]))

"""The parts of `h3_aoti` and its patch module that need no C++ build."""

import pytest
import torch

import h3_aoti
import spaces_constant_binding_patch as binding
from h3_aoti import PackageError
from tests.support.toy_blocks import ToyBlock, make_toy_inputs, make_toy_stack

pytestmark = pytest.mark.usefixtures("isolated_inference")

TORCH_VERSION = "torch" + ".".join(torch.__version__.split(".")[:2])


def test_key_default(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    assert h3_aoti.artifact_key() == f"bf16/{TORCH_VERSION}/cpu/dynamic"


def test_key_includes_precision_gpu_and_shape(monkeypatch):
    monkeypatch.setenv("H3_QUANT", "INT8")
    assert h3_aoti.width() == "int8"
    monkeypatch.setenv("H3_WIDTH", "Fp8")
    monkeypatch.setenv("H3_AOTI_SHAPE", "768x1344x124")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda: (12, 0))
    assert h3_aoti.artifact_key() == f"fp8/{TORCH_VERSION}/sm120/768x1344x124"
    assert h3_aoti.artifact_key("fused-int8").startswith("fused-int8/")


@pytest.mark.parametrize(
    "setting", ["AOTI=yes", "AOTI_SHAPE=big", "AOTI_SHAPE=0x0x0", "WIDTH=../up", "AOTI_DURATION=1h", "AOTI_REPO_TYPE=x"]
)
def test_invalid_setting_raises(setting, monkeypatch):
    name, value = f"H3_{setting}".split("=")
    monkeypatch.setenv(name, value)
    with pytest.raises(PackageError, match=value):
        h3_aoti.maybe_load([make_toy_stack()])


def test_pad_temb_repeats_last_row():
    temb = torch.arange(4.0).view(2, 2)
    assert h3_aoti.pad_temb(temb, 4).tolist() == [[0, 1], [2, 3], [2, 3], [2, 3]]
    assert len(h3_aoti.pad_temb(temb)) == 4


def test_pad_temb_rejects_extra_timesteps():
    with pytest.raises(PackageError, match="2 timesteps"):
        h3_aoti.pad_temb(torch.zeros(2, 2), 1)


@pytest.mark.slow
def test_instance_forward_adds_no_anonymous_constants():
    stack = make_toy_stack(strict=False)
    stack.blocks[0].forward = stack.blocks[0].forward
    signature = h3_aoti._export_stack(stack, torch.device("cpu")).graph_signature
    assert not signature.lifted_tensor_constants
    assert "unregistered" in signature.buffers


def test_overridden_forward_is_rejected(tmp_path):
    stack = make_toy_stack()
    stack.blocks[0].up.forward = torch.relu
    with pytest.raises(PackageError, match="another `forward`"):
        list(h3_aoti.build([stack], tmp_path, "cpu"))


def test_anonymous_constant_is_rejected(tmp_path):
    exported = torch.export.export(ToyBlock(), make_toy_inputs())
    with pytest.raises(PackageError, match=r"no block can supply \(unregistered\)"):
        h3_aoti.compile_and_save(exported, tmp_path)
    assert not list(tmp_path.iterdir())


def test_status_omits_download_secrets(monkeypatch):
    def fail_download(*_, **__):
        raise OSError("403 for url 'https://cdn.example/package.pt2?Signature=secret' with b'Bearer secret'")

    monkeypatch.setenv("H3_AOTI_REPO", "owner/packages")
    monkeypatch.setattr("huggingface_hub.snapshot_download", fail_download)
    assert not h3_aoti.maybe_load([make_toy_stack()], "toy")
    assert "403" in h3_aoti.status()
    assert "secret" not in h3_aoti.status()


@pytest.mark.slow
def test_bypassed_cflags_patch_fails_build(tmp_path, monkeypatch):
    monkeypatch.setattr(binding, "_applied_patches", set())
    monkeypatch.setattr(torch._inductor, "aoti_compile_and_package", lambda *_, **__: None)
    with pytest.raises(PackageError, match=r"bypassed the patch of .*_get_optimization_cflags"):
        list(h3_aoti.build([make_toy_stack(strict=False)], tmp_path, "cpu"))


@pytest.mark.slow
def test_bypassed_triton_patch_raises(tmp_path, monkeypatch):
    pytest.importorskip("triton")
    monkeypatch.setattr(binding, "_applied_patches", set())
    with pytest.raises(PackageError, match=r"bypassed the patch of triton\.compile"):  # noqa: SIM117
        with binding._patch_triton(tmp_path / "gpu.lock"):
            pass


@pytest.mark.slow
def test_triton_patch_restores_maxnreg(tmp_path, monkeypatch):
    triton = pytest.importorskip("triton")
    from triton.backends.compiler import GPUTarget

    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(binding, "_applied_patches", set())

    def empty_kernel(pointer, maxnreg: "triton.language.constexpr"):
        pass

    signature = {"pointer": "*fp32", "maxnreg": "constexpr"}
    source = triton.compiler.ASTSource(triton.JITFunction(empty_kernel), signature, {"maxnreg": 168})
    with binding._patch_triton(tmp_path / "gpu.lock"):
        kernel = triton.compile(source, target=GPUTarget("cuda", 90, 32), options={"num_warps": 4})  # as Inductor does
    assert ".maxnreg 168" in kernel.asm["ptx"]


@pytest.mark.slow
def test_inductor_autotuning_holds_gpu_lock(tmp_path, monkeypatch):
    pytest.importorskip("triton")
    from filelock import FileLock, Timeout
    from torch._inductor.runtime.triton_heuristics import CachingAutotuner

    lock_path = tmp_path / "gpu.lock"
    monkeypatch.setattr(binding, "_applied_patches", {"compile"})
    monkeypatch.setattr(CachingAutotuner, "benchmark_all_configs", lambda _: FileLock(lock_path).acquire(timeout=0))
    with binding._patch_triton(lock_path), pytest.raises(Timeout):
        CachingAutotuner.benchmark_all_configs(None)

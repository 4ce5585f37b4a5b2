import pytest
import torch


@pytest.fixture(autouse=True)
def plain_cpu(monkeypatch):
    """This machine, less what would send a product back to the library."""
    hidden = ("cpu_name", "amx_bf16", "amx_fp16", "bf16", "avx512_vnni", "i8mm")
    kept = {k: v for k, v in torch.cpu.get_capabilities().items() if k not in hidden}
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: kept)

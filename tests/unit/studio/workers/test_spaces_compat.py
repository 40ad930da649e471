import torch

from h3_studio.workers.spaces_compat import restore_maybe_exchange_device


def test_aliased_exchange_device_is_restored(monkeypatch):
    original = object()
    monkeypatch.setattr(torch._C, "_cuda_maybeExchangeDevice", original, raising=False)
    monkeypatch.setattr(torch.cuda, "_maybe_exchange_device", torch.cuda._exchange_device)
    restore_maybe_exchange_device()
    assert torch.cuda._maybe_exchange_device is original


def test_restore_tolerates_missing_attribute(monkeypatch):
    monkeypatch.delattr(torch.cuda, "_maybe_exchange_device")
    restore_maybe_exchange_device()
    assert not hasattr(torch.cuda, "_maybe_exchange_device")

"""`Gpu` is what the emulator replaces. Here its own calls meet the libraries' real signatures."""

import gc
from types import SimpleNamespace
from unittest import mock

import cupy
import numpy as np
import pytest
import torch

from prefixserve.kernels.choice import load_kernels
from prefixserve.kernels.cuda.gpu import Gpu, GpuMemory
from prefixserve.kernels.interface import BackendUnavailable

REPLACED = [
    *("current_device", "current_stream", "get_device_properties", "Stream", "stream"),
    *("CUDAGraph", "graph", "empty_cache", "reset_peak_memory_stats"),
    *("max_memory_reserved", "memory_reserved", "mem_get_info", "set_device"),
]


@pytest.fixture
def cuda(monkeypatch):
    """Stands in for `torch.cuda`, refusing any call that the real function would not bind."""
    calls = mock.MagicMock()
    for name in REPLACED:
        calls.attach_mock(mock.create_autospec(getattr(torch.cuda, name)), name)
        monkeypatch.setattr(torch.cuda, name, getattr(calls, name))
    calls.current_device.return_value = 0
    calls.mem_get_info.return_value = (75, 80)
    calls.memory_reserved.return_value = 0
    calls.get_device_properties.return_value = SimpleNamespace(
        name="Tesla T4", major=9, minor=5, multi_processor_count=132
    )
    return calls


def test_a_capture_follows_a_warm_up_on_its_own_stream(cuda):
    gpu = Gpu()
    cuda.mock_calls.clear()
    replay = gpu.capture(lambda: cuda.launches(collects=gc.isenabled()))
    replay()
    order = [name for name, _, _ in cuda.mock_calls if "launches" in name or "()." in name]
    assert order == [
        *("Stream().wait_stream", "stream().__enter__", "launches", "stream().__exit__"),
        *("graph().__enter__", "launches", "graph().__exit__", "CUDAGraph().replay"),
    ]
    assert cuda.launches.call_args.kwargs == {"collects": False} and gc.isenabled()
    assert cuda.graph.call_args.kwargs["stream"] is cuda.stream.call_args.args[0]


def test_later_graphs_share_the_pool_of_the_first(cuda):
    gpu = Gpu()
    gpu.capture(cuda.launches), gpu.capture(cuda.launches)
    pools = [call.kwargs["pool"] for call in cuda.graph.call_args_list]
    assert pools == [None, cuda.CUDAGraph.return_value.pool.return_value]


def test_a_raw_kernel_goes_to_torchs_stream_of_the_moment(cuda, monkeypatch):
    entered, from_external = [], cupy.cuda.Stream.from_external

    def wrap(stream):
        entered.append(from_external(stream).ptr)
        return mock.MagicMock()  # entering the real one needs a driver

    monkeypatch.setattr(cupy, "cuda", SimpleNamespace(Stream=SimpleNamespace(from_external=wrap)))
    gpu, kernel = Gpu(), mock.Mock()
    for handle in (0, 0x1234):
        cuda.current_stream.return_value = SimpleNamespace(__cuda_stream__=lambda h=handle: (0, h))
        gpu.launch(kernel, (3, 2), 64, (np.int32(7),))
    assert entered == [0, 0x1234]
    kernel.assert_called_with((3, 2), (64,), (7,))


def test_memory_is_measured_from_a_reset_peak(cuda):
    cuda.max_memory_reserved.return_value, cuda.memory_reserved.return_value = 30, 20
    cuda.mem_get_info.return_value = (55, 80)
    assert Gpu().measure(cuda.work) == GpuMemory(total_bytes=80, available_bytes=75, peak_bytes=30)
    order = [name for name, _, _ in cuda.mock_calls]
    assert order.index("reset_peak_memory_stats") < order.index("work")


def test_memory_that_is_taken_outside_torch_is_measured(cuda):
    gpu = Gpu()
    cuda.memory_reserved.return_value = 20
    cuda.mem_get_info.return_value = (52, 80)
    assert gpu.measure(cuda.work).outside_bytes == 3


def test_a_launch_first_moves_its_thread_to_the_card(cuda):
    cuda.current_device.return_value = 1
    gpu = Gpu()
    cuda.mock_calls.clear()
    gpu.launch_triton({(1,): cuda.kernel}, (1,))
    assert cuda.mock_calls == [mock.call.set_device(1), mock.call.kernel()]


def test_released_graphs_are_destroyed_once(cuda):
    gpu = Gpu()
    gpu.capture(cuda.launches), gpu.capture(cuda.launches)
    gpu.release_graphs(), gpu.release_graphs()
    assert cuda.CUDAGraph.return_value.reset.call_count == 2


@pytest.mark.parametrize("device", ["auto", "cuda"])
def test_a_gpu_with_an_old_driver_is_an_error_and_not_a_cpu_worker(monkeypatch, device):
    too_old = RuntimeError("The NVIDIA driver on your system is too old (found version 12040).")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.setattr(torch.cuda, "init", mock.Mock(side_effect=too_old))
    with pytest.raises(BackendUnavailable, match=r"(?s)found version 12040.*'cuda12' extra"):
        load_kernels(device, torch.bfloat16, torch.get_num_threads())


def test_cublas_is_kept_from_adding_in_16_bits(cuda):
    matmul = torch.backends.cuda.matmul
    options = [f"allow_{kind}_reduced_precision_reduction" for kind in ("bf16", "fp16")]
    for option in options:
        setattr(matmul, option, True)
    Gpu()
    assert not any(getattr(matmul, option) for option in options)


def test_an_old_card_is_refused_by_name(cuda):
    cuda.get_device_properties.return_value.major = 7
    with pytest.raises(BackendUnavailable, match=r"Tesla T4 has compute capability 7\.5"):
        Gpu()


def test_asking_for_cuda_without_a_gpu_is_a_clear_error(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 0)
    with pytest.raises(BackendUnavailable, match="finds no GPU; set device to 'auto' or 'cpu'"):
        load_kernels("cuda", torch.bfloat16, torch.get_num_threads())

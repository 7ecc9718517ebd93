"""What `Gpu` decides by itself, on a stand-in for `torch.cuda`.

Launches, streams and graphs need a driver. The other tests of this folder cover them when they run
on a real card, with `PREFIXSERVE_TEST_GPU=1`.
"""

import gc
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from types import SimpleNamespace
from unittest import mock

import pytest
import torch

from prefixserve.kernels.choice import load_kernels
from prefixserve.kernels.cuda.gpu import Gpu, GpuMemory
from prefixserve.kernels.interface import BackendUnavailable


class FakeCuda:
    """Cards of 80 bytes with torch's caching allocator. Each new thread starts on card 0."""

    def __init__(self):
        self.properties = SimpleNamespace(name="T4", major=9, minor=5, multi_processor_count=132)
        self.held_bytes = 0
        self.cached_bytes = 0  # freed by their tensors, and still reserved by torch
        self.outside_bytes = 5
        self._peak_bytes = 0
        self._thread = threading.local()

    def allocate(self, held_bytes=0, temporary_bytes=0):
        self.held_bytes += held_bytes
        self.cached_bytes += temporary_bytes
        self._peak_bytes = max(self._peak_bytes, self.memory_reserved())

    def current_device(self):
        return getattr(self._thread, "device", 0)

    def set_device(self, index):
        self._thread.device = index

    def get_device_properties(self, device):
        return self.properties

    def empty_cache(self):
        self.cached_bytes = 0

    def memory_reserved(self, device=None):
        return self.held_bytes + self.cached_bytes

    def max_memory_reserved(self, device):
        return self._peak_bytes

    def reset_peak_memory_stats(self, device):
        self._peak_bytes = self.memory_reserved()

    def mem_get_info(self, device):
        return 80 - self.outside_bytes - self.memory_reserved(), 80


@pytest.fixture
def cuda(monkeypatch):
    fake = FakeCuda()
    for name in vars(FakeCuda):
        if not name.startswith("_") and name != "allocate":
            monkeypatch.setattr(torch.cuda, name, getattr(fake, name))
    for name in ("current_stream", "Stream", "stream", "CUDAGraph", "graph"):
        monkeypatch.setattr(torch.cuda, name, mock.MagicMock())
    return fake


def test_the_peak_of_memory_is_that_of_the_measured_work_alone(cuda):
    gpu = Gpu()
    cuda.allocate(held_bytes=20, temporary_bytes=50)  # as loading the weights does
    memory = gpu.measure(lambda: cuda.allocate(temporary_bytes=10))
    assert memory == GpuMemory(total_bytes=80, available_bytes=75, peak_bytes=30)


def test_memory_that_is_taken_outside_torch_is_measured(cuda):
    gpu = Gpu()
    cuda.allocate(held_bytes=20)
    cuda.outside_bytes += 3
    memory = gpu.measure(lambda: None)
    assert (memory.available_bytes, memory.outside_bytes) == (72, 3)


def test_a_launch_from_a_new_thread_goes_to_the_workers_card(cuda):
    cuda.set_device(1)
    gpu = Gpu()
    cards = []

    class Kernel(dict):
        arg_names = ()

    kernel = Kernel({(1,): lambda: cards.append(cuda.current_device())})
    with ThreadPoolExecutor(1) as thread:
        thread.submit(gpu.launch_triton, kernel, (1,)).result()
    assert cards == [1]


@pytest.mark.parametrize("fails", [False, True])
def test_garbage_is_not_collected_during_a_capture_and_is_again_after_it(cuda, fails):
    collecting = []

    def launches():
        collecting.append(gc.isenabled())
        is_warm_up = len(collecting) == 1
        if fails and not is_warm_up:
            raise RuntimeError("the capture failed")

    with pytest.raises(RuntimeError, match="capture failed") if fails else nullcontext():
        Gpu().capture(launches)
    assert collecting == [True, False] and gc.isenabled()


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
    cuda.properties.major = 7
    with pytest.raises(BackendUnavailable, match=r"T4 has compute capability 7\.5"):
        Gpu()


def test_asking_for_cuda_without_a_gpu_is_a_clear_error(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 0)
    with pytest.raises(BackendUnavailable, match="finds no GPU; set device to 'auto' or 'cpu'"):
        load_kernels("cuda", torch.bfloat16, torch.get_num_threads())

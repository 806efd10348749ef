"""`AdapterSuite`, over every built-in adapter."""

import os

import pytest
from support import cuda
from support.split_gpu import cupy_device, import_torch

from threadctx import gpu_context, testing

simulated = pytest.mark.simulated_gpus(3)


def with_cpu_devices_for_jax():
    os.environ.update(XLA_FLAGS="--xla_force_host_platform_device_count=3", JAX_PLATFORMS="cpu")


def with_cpu_devices_for_tensorflow():
    import tensorflow as tf

    parts = [tf.config.LogicalDeviceConfiguration()] * 3
    tf.config.set_logical_device_configuration(tf.config.list_physical_devices("CPU")[0], parts)


@pytest.mark.real_gpus
class TestTorch(testing.AdapterSuite):
    module = "torch"

    def import_library(self):
        return import_torch()

    def device_used(self, torch):
        return torch.ones(1, device="cuda").device.index

    def choosing(self, torch, gpu):
        return torch.cuda.device(gpu)


@pytest.mark.real_gpus
class TestCupy(testing.AdapterSuite):
    module = "cupy"

    def device_used(self, cupy):
        return cupy_device(cupy)


@pytest.mark.real_gpu
class TestNumba(testing.AdapterSuite):
    module, gpus = "numba.cuda", (0, 0)  # it does not work on the split GPU

    def device_used(self, numba):
        return numba.current_context().device.id


@simulated
@pytest.mark.jax
class TestJax(testing.AdapterSuite):
    module = "jax"

    def import_library(self):
        with_cpu_devices_for_jax()
        return super().import_library()

    def device_used(self, jax):
        return jax.numpy.ones(1).device.id

    def choosing(self, jax, gpu):
        return jax.default_device(jax.devices()[gpu])


@simulated
@pytest.mark.cuda_core
class TestCudaCore(testing.AdapterSuite):
    module = "cuda.core"

    def device_used(self, core):
        return core.Device().device_id


@pytest.mark.any_gpus
@pytest.mark.pycuda
class TestPycuda(testing.AdapterSuite):
    module, default_device = "pycuda.driver", None

    def device_used(self, driver):
        memory = driver.mem_alloc(64)
        return cuda.device_of(int(memory))


@simulated
@pytest.mark.theano
class TestTheano(testing.AdapterSuite):
    module, default_device = "theano", 1

    def import_library(self):
        from threadctx.integrations.theano import use

        use("cuda1")
        return super().import_library()

    def device_used(self, theano):
        import numpy as np

        return gpu_context(theano.shared(np.ones(2, "float32")).type.context).device


@pytest.mark.keras
class TestKerasOnTheano(TestTheano):
    module = "keras"

    def device_used(self, keras):
        return gpu_context(keras.backend.variable([1, 2]).type.context).device


@simulated
@pytest.mark.frameworks
class TestTensorflow(testing.AdapterSuite):
    module = "tensorflow"

    def import_library(self):
        with_cpu_devices_for_tensorflow()
        return super().import_library()

    def device_used(self, tf):
        made = [tf.ones(2) + 1, tf.Variable([1.0]), tf.function(tf.sin)(tf.ones(2))]
        (name,) = {each.device for each in made}
        return int(name[-1])

    def choosing(self, tf, gpu):
        return tf.device(f"CPU:{gpu}")


class Keras3(testing.AdapterSuite):
    module = "keras"

    def import_library(self):
        os.environ["KERAS_BACKEND"] = self.back_end
        return super().import_library()

    def device_used(self, keras):
        layer = keras.layers.Dense(2)
        (number,) = map(
            int, set(map(self.number_of, [layer(keras.ops.ones((1, 2))), layer.kernel.value]))
        )
        return number


@simulated
@pytest.mark.frameworks
class TestKerasOnTensorflow(Keras3):
    back_end = "tensorflow"

    def import_library(self):
        with_cpu_devices_for_tensorflow()
        return super().import_library()

    def number_of(self, tensor):
        return tensor.device[-1]

    def choosing(self, keras, gpu):
        return keras.device(f"cpu:{gpu}")


@simulated
@pytest.mark.frameworks
class TestKerasOnJax(Keras3):
    back_end = "jax"

    def import_library(self):
        with_cpu_devices_for_jax()
        return super().import_library()

    def number_of(self, array):
        return array.device.id

    def choosing(self, keras, gpu):
        return keras.device(f"cpu:{gpu}")


@pytest.mark.real_gpus
class TestKerasOnTorch(Keras3):
    back_end = "torch"

    def import_library(self):
        import_torch()
        return super().import_library()

    def number_of(self, tensor):
        return tensor.device.index

    def choosing(self, keras, gpu):
        return keras.device(f"gpu:{gpu}")


@simulated
@pytest.mark.frameworks
class TestWarp(testing.AdapterSuite):
    """Warp cannot start on the simulator, so it is given CPU devices under the GPUs' names."""

    module = "warp"

    def import_library(self):
        import warp

        runtime = warp.get_device("cpu").runtime
        for name in {"cuda:0", "cuda:1", "cuda:2"} - runtime.device_map.keys():
            runtime.device_map[name] = warp.Device(runtime, name)
        vars(runtime)["default_device"] = runtime.device_map["cuda:0"]
        return warp

    def test_its_own_choice_outlasts_a_yield(self):
        warp = self.import_library()

        @gpu_context(1)
        def places():
            with warp.ScopedDevice("cpu"):
                yield
                yield warp.get_device().alias
            yield warp.get_device().alias

        assert list(places()) == [None, "cpu", "cuda:1"]

    def device_used(self, warp):
        with warp.ScopedDevice("cpu"):  # for this scope alone
            assert warp.zeros(2).device.alias == "cpu"
        return int(warp.zeros(2).device.alias[-1])

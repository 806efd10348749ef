"""Real TensorFlow. On the simulator, several CPU devices stand in for its GPUs."""

import asyncio
import json
import re
import threading
from concurrent.futures import Future, ThreadPoolExecutor
from types import SimpleNamespace

import pytest
from support import on_thread, python

import threadctx
from threadctx import capture, gpu_context
from threadctx._libraries.tensorflow.numbering import logical_devices
from threadctx.testing import simulated_env


def test_its_numbers_skip_hidden_gpus_and_count_parts():
    config = SimpleNamespace(
        list_physical_devices=lambda kind: ["a", "b", "c", "d"],
        get_visible_devices=lambda kind: ["d", "b"],
        get_logical_device_configuration={"b": ["half", "half"]}.get,
    )
    assert logical_devices(config) == {"GPU:0": 1, "GPU:1": 1, "GPU:2": 3}


@pytest.mark.frameworks
@pytest.mark.simulated_gpus(4)
def test_a_scope_starts_nothing_and_follows_the_final_numbering():
    import tensorflow as tf

    def where():
        return (tf.ones(2) + 1).device[-5:]

    with gpu_context(2):
        divide_cpu(tf)  # refused once it has started
        with tf.device("CPU:1"):
            assert (where(), capture().device) == ("CPU:1", 1)
            with threadctx.inherit():
                assert on_thread(where) == "CPU:1"
        assert where() == "CPU:2"
        assert threadctx.report()["libraries"]["tensorflow"] == "cuda2"
    assert gpu_context(tf.config.list_logical_devices("CPU")[1]).device == 1
    with gpu_context(3):  # other libraries may still use it
        with pytest.raises(tf.errors.InvalidArgumentError, match="cuda3 is hidden from TensorFlow"):
            where()
    traced = tf.function(gpu_context(1)(lambda: tf.ones(2) + 1)).get_concrete_function()
    assert {op.device[-5:] for op in traced.graph.get_operations() if op.type == "AddV2"} == {
        "CPU:1"
    }

    @threadctx.load_once
    def misplaced():
        with tf.device("CPU:0"):
            return [tf.Variable([1.0])]

    with gpu_context(1), pytest.raises(threadctx.DeviceError, match="on cuda0"):
        misplaced()


@pytest.mark.frameworks
def test_the_doctor_explains_its_memory():
    for setting, count in [("", 1), ("true", 0)]:
        env = simulated_env(1) | {"TF_FORCE_GPU_ALLOW_GROWTH": setting}
        report = json.loads(python("-m", "threadctx", "doctor", "--json", env=env).stdout)
        assert str(report["findings"]).count("set_memory_growth") == count


def divide_cpu(tf):
    parts = [tf.config.LogicalDeviceConfiguration()] * 3
    tf.config.set_logical_device_configuration(tf.config.list_physical_devices("CPU")[0], parts)


@pytest.mark.frameworks
@pytest.mark.simulated_gpus(3)
def test_renumbering_pausing_and_graphs():
    """One test, since importing TensorFlow takes longer than all of them."""
    import tensorflow as tf

    check_scopes_that_opened_before_it_was_renumbered(tf)
    check_that_its_own_device_pauses(tf)
    check_graphs_of_tensorflow_1(tf)


def check_scopes_that_opened_before_it_was_renumbered(tf):
    def where(tensor):  # a tensor that exists lets the op skip all of TensorFlow's set-up
        return tf.raw_ops.Neg(x=tensor).device[-5:]

    is_open, made = threading.Event(), Future()

    @gpu_context(2)
    def wait_in_a_scope():
        is_open.set()
        return where(made.result(60))

    with ThreadPoolExecutor(1) as pool, gpu_context(1):
        other = pool.submit(wait_in_a_scope)
        assert is_open.wait(60)
        with gpu_context(2):
            divide_cpu(tf)
            assert tf.raw_ops.Timestamp().device[-5:] == "CPU:2"  # this starts it
            made.set_result(tensor := tf.constant([1.0]))
        assert (other.result(), where(tensor)) == ("CPU:2", "CPU:1")
    assert where(tensor) == "CPU:0"


def check_that_its_own_device_pauses(tf):
    def where():
        return int((tf.ones(2) + 1).device[-1])

    async def after_a_pause():
        await asyncio.sleep(0)
        return where()

    async def hold(gpu, own):
        with gpu_context(gpu):
            with tf.device(f"CPU:{own}"):
                seen = [await after_a_pause(), capture().device]
                with gpu_context(gpu):
                    seen.append(await after_a_pause())
                seen.append(await after_a_pause())
            return [*seen, await after_a_pause()]

    async def main():
        return await asyncio.gather(hold(1, 2), after_a_pause(), hold(2, 1))

    assert asyncio.run(main()) == [[2, 2, 1, 2, 1], 0, [1, 1, 2, 1, 2]]

    @gpu_context(1)
    def generate():
        with tf.device("CPU:2"):
            yield where()
            yield where()
        yield where()

    assert [(inside, where()) for inside in generate()] == [(2, 0), (2, 0), (1, 0)]


def check_graphs_of_tensorflow_1(tf):
    v1 = tf.compat.v1

    def devices_used(device, **settings):
        with tf.Graph().as_default() as graph, graph.device(device):
            given = v1.placeholder(tf.float32)
            result = tf.sin(given)
        options, trace = v1.RunOptions(output_partition_graphs=True), v1.RunMetadata()
        config = v1.ConfigProto(device_count={"CPU": 3}, **settings)
        with v1.Session(graph=graph, config=config) as session:
            session.run(result, {given: 1}, options, trace)
        nodes = [node for part in trace.partition_graphs for node in part.node]
        return {node.device[-5:] for node in nodes if node.op == "Sin"}

    with tf.device("CPU:2"):  # TensorFlow's own scope does not reach a graph either
        assert devices_used(None) == {"CPU:0"}
    with gpu_context(0):
        assert devices_used(None) == {"CPU:0"}
    with gpu_context(2):
        with pytest.raises(threadctx.DeviceError, match="run on cuda0, in a scope on cuda2") as no:
            devices_used(None)
        (remedy,) = re.findall(r'graph\.device\("(.*?)"\)', str(no.value))
        assert devices_used(remedy, allow_soft_placement=True) == {"CPU:2"}

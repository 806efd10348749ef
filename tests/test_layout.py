"""The direction of imports, and what a program pays for."""

import graphlib
import inspect
import pickle
import pickletools
import re

import pytest
from support import ROOT, program

import threadctx
import threadctx.integrations.keras
import threadctx.integrations.theano
import threadctx.testing
from threadctx._scope import hooks
from threadctx.testing import simulated_env

ROW = re.compile(r"^\| (\[?`\w+(?:/|\.py)`[^|]*)\|", re.M)
# The rows of the table in the docs, from the lowest up.
LAYERS = [
    re.findall(r"`(\w+)(?:/|\.py)`", row)
    for row in ROW.findall((ROOT / "docs" / "architecture.md").read_text())
]
IMPORT = re.compile(
    r"^ *(?:from (threadctx\S*) c?import (\([^)]*\)|.*)|import (threadctx\S*))", re.M
)
ONLY_FOR_TYPES = re.compile(r"^if TYPE_CHECKING:\n(?:(?:    .*)?\n)*", re.M)


def imports(types_too):
    """Each module's imports of others, wherever in the module they stand."""
    sources = {}
    for path in (ROOT / "threadctx").rglob("*"):
        if path.suffix in (".py", ".pyx", ".pxd"):
            name = ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__")
            text = path.read_text() if types_too else ONLY_FOR_TYPES.sub("", path.read_text())
            sources[name] = sources.get(name, "") + text
    graph = {name: set() for name in sources}
    for name, text in sources.items():
        for package, members, whole in IMPORT.findall(text):
            words = re.findall(r"\w+", re.sub(r" as \w+|#.*", "", members))
            candidates = [f"{package}.{word}" for word in words]
            graph[name] |= {each if each in sources else package for each in candidates} or {whole}
    return graph


def test_the_docs_list_every_folder_once():
    found = {(name + ".").split(".")[1] for name in imports(types_too=True)} - {""}
    assert sorted(name for row in LAYERS for name in row) == sorted(found)


def test_imports_follow_the_order_in_the_docs():
    level = {name: number for number, names in enumerate(LAYERS) for name in names}
    level[""] = len(LAYERS) - 1  # the package itself
    wrong = [
        (module, imported)
        for module, others in imports(types_too=True).items()
        for imported in others
        if level[(imported + ".").split(".")[1]] > level[(module + ".").split(".")[1]]
    ]
    assert wrong == []


def test_no_folders_import_each_other():
    def folder(module):
        is_package = (ROOT / module.replace(".", "/")).is_dir()
        return module if is_package or module.count(".") == 1 else module.rpartition(".")[0]

    graph = {}
    for module, others in imports(types_too=False).items():
        graph.setdefault(folder(module), set()).update(set(map(folder, others)) - {folder(module)})
    graphlib.TopologicalSorter(graph).prepare()


def test_only_the_driver_layer_calls_cuda():
    paths = [path for path in (ROOT / "threadctx").rglob("*.p[xy]*") if path.suffix != ".pyc"]
    calls = re.compile(r"api\.cu[A-Z]|\bcu(Ctx|Init|Stream|Graph|Mem|Device)\w*\(")
    assert {path.parent.name for path in paths if calls.search(path.read_text())} == {"_driver"}


def test_each_hook_has_its_provider():
    provided = [name for names in hooks.PROVIDERS.values() for name in names]
    assert sorted(provided) == sorted(hooks.__annotations__)
    assert all(getattr(hooks, name) for name in provided)


def test_the_public_faces_are_thin_and_nothing_scans_the_heap():
    paths = (ROOT / "threadctx").rglob("*")
    sources = {path: path.read_text() for path in paths if path.suffix in (".py", ".pyx")}
    faces = [
        text for path, text in sources.items() if path.parent.name in ("adapters", "integrations")
    ]
    assert 0 < sum(text.count("\n") for text in faces) < 1200
    assert [
        path for path, text in sources.items() if re.search("get_objects|get_referrers", text)
    ] == []


def test_there_is_no_import_circle():
    graph = imports(types_too=False)
    assert "threadctx._driver.cuda_api" in graph["threadctx._scope.entries"]
    graphlib.TopologicalSorter(graph).prepare()


def test_a_program_without_theano_loads_no_code_for_it():
    source = """
        import sys, threadctx
        with threadctx.gpu_context("cuda0"), threadctx.inherit_in_threads():
            with threadctx.GpuThreadPoolExecutor(1, private_streams=True) as pool:
                pool.submit(threadctx.capture).result()
            threadctx.report(), threadctx.child_env(0)
        try:
            threadctx.gpu_context("dev0").device
        except threadctx.DeviceError:
            print(*(name for name in sys.modules if name.startswith("threadctx.")))
    """
    loaded = program(source, env=simulated_env(1)).stdout
    assert "threadctx._scope.scope" in loaded
    assert re.findall("theano|gpuarray|pygpu|keras|_serving|torch|jax|pycuda|cupy", loaded) == []


@pytest.mark.parametrize(
    "module",
    [
        threadctx,
        threadctx.adapters,
        threadctx.driver,
        threadctx.testing,
        threadctx.integrations.keras,
        threadctx.integrations.theano,
    ],
    ids=lambda module: module.__name__,
)
def test_public_objects_name_their_public_module(module):
    for thing in (getattr(module, name) for name in module.__all__):
        if inspect.isclass(thing) or inspect.isroutine(thing):
            assert thing.__module__ == module.__name__, thing
            assert pickle.loads(pickle.dumps(thing)) is thing


def test_new_pickles_name_nothing_private():
    device = threadctx.Device(0, "H100", "GPU-fe6a", "0000:1A:00.0", 1)
    data = pickle.dumps([threadctx.gpu_context(1), threadctx.make_initializer([0, 1]), device], 2)
    named = {text for code, text, _ in pickletools.genops(data) if code.name == "GLOBAL"}
    assert named == {"threadctx gpu_context", "threadctx make_initializer", "threadctx Device"}

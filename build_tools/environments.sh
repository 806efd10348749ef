# Sourced by the scripts that need Python environments. They live in .envs/ and are reused.
root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
envs=$root/.envs
conda=$(command -v micromamba || command -v mamba || command -v conda || true)
export PIP_DISABLE_PIP_VERSION_CHECK=1 PIP_ROOT_USER_ACTION=ignore THREADCTX_C_CACHE=$envs/cython
unset PYTHONDONTWRITEBYTECODE  # or each test's process would compile every module anew

test_tools=(pytest pytest-xdist pytest-timeout hypothesis)
loops=(uvloop trio anyio greenlet)  # how they are followed depends on the version of Python
# The reference BLAS is a tenth the size of OpenBLAS, and its speed does not matter here.
gpuarray_packages=(pygpu=0.7.6 numpy=1.23 'libblas=*=*netlib' 'setuptools<60' six pip)
# Keras 2.3, the last to run on Theano, needs Python 3.9. Celery 5.7, which can spawn, needs 3.10.
keras_packages=(python=3.9 "${gpuarray_packages[@]}" 'scipy<1.11' pyyaml)
celery_packages=(python=3.10 "${gpuarray_packages[@]}")

say() { printf '\n== %s (%s)\n' "$*" "$(date +%T)" >&2; }

# pip_in PREFIX ARGUMENTS...
pip_in() { "$1/bin/python" -m pip install --quiet --no-compile "${@:2}"; }

# conda_create PREFIX PACKAGES...
conda_create() {
    local log
    log=$("$conda" create --yes --prefix "$1" --override-channels -c conda-forge "${@:2}" 2>&1) ||
        { echo "$log" >&2; return 1; }
}

add_theano() { pip_in "$1" --no-deps --no-build-isolation theano==1.0.5; }
add_keras() { pip_in "$1" --no-deps keras==2.3.1 keras-applications keras-preprocessing; }

create_demo() { "${PYTHON:-python3}" -m venv "$1"; }

create_core() {
    create_demo "$1"
    pip_in "$1" "${test_tools[@]}" numpy "${loops[@]}"
    # cuda.core needs Python 3.10, and today's JAX 3.11.
    pip_in "$1" 'cuda-core; python_version >= "3.10"' 'cuda-bindings; python_version >= "3.10"' \
        'jax; python_version >= "3.11"'
}

create_tools() {
    create_demo "$1"
    pip_in "$1" ruff cython-lint mypy pytest build auditwheel patchelf check-jsonschema
    pip_in "$1" 'mkdocs<2' mkdocs-material celery
}

# PyTorch runs on the CPU, since the simulator has no kernels. pip keeps conda's build of it.
create_pytorch() {
    conda_create "$1" python=3.12 pip numpy 'pytorch=*=cpu_generic*'
    pip_in "$1" "${test_tools[@]}" transformers fastapi httpx keras peft sentence-transformers \
        prometheus-client distributed 'ray[serve]'
}

create_frameworks() {
    create_demo "$1"
    # TensorFlow 2.22 cannot be imported with NumPy 2.6.
    pip_in "$1" "${test_tools[@]}" tensorflow-cpu 'numpy<2.6' keras jax warp-lang gradio onnxruntime xgboost-cpu
}

create_theano() {
    conda_create "$1" "${keras_packages[@]}" pocl ocl-icd clblast 'h5py<3'
    add_theano "$1"
    add_keras "$1"
    pip_in "$1" "${test_tools[@]}" "${loops[@]}" 'celery==5.4.*'
    pip_in "$1" --no-deps --target "$1/keras-2.2" keras==2.2.4
    # NVRTC needs no GPU. From 12.9 it calls a private part of the driver, which is not simulated.
    pip_in "$1" --no-deps --target "$1/nvrtc" 'nvidia-cuda-nvrtc-cu12==12.8.*'
}

create_workers() {
    conda_create "$1" python=3.12 pip pycuda redis-server uwsgi
    pip_in "$1" "${test_tools[@]}" 'celery[redis]>=5.7' gunicorn gevent uvicorn joblib \
        distributed nvidia-ml-py pyinstaller fastapi uvloop httptools websockets flask eventlet \
        'sentry-sdk>=3' opentelemetry-sdk 'opentelemetry-instrumentation-threading>=0.55b0' ddtrace \
        trio aiohttp django quart litestar ipykernel optuna scikit-learn sqlalchemy aiosqlite
    # Debian 12 has these.
    pip_in "$1" --no-deps --target "$1/old-pytest" pytest==7.2.2 pluggy==1.0.0 attrs
}

# Its own GCC builds its wheel, since each release turns more warnings into errors.
create_newest() {
    conda_create "$1" 'python=3.15=*_cp315' pip 'gcc>=15'
    pip_in "$1" "${test_tools[@]}" numpy "${loops[@]}"
}

create_nogil() {
    conda_create "$1" python=3.14 python-freethreading pip
    pip_in "$1" --prefer-binary "${test_tools[@]}" numpy "${loops[@]}"
}

# ensure NAME: creates .envs/NAME unless it has been made from the same recipe.
ensure() {
    local prefix=$envs/$1 recipe
    recipe=$({ declare -f "create_$1"; echo "${test_tools[@]}" "${loops[@]}" "${keras_packages[@]}"; } | cksum)
    [ "$(cat "$prefix/.recipe" 2>/dev/null)" != "$recipe" ] || return 0
    say "Setting up .envs/$1"
    rm -rf "$prefix"
    "create_$1" "$prefix"
    echo "$recipe" > "$prefix/.recipe"
}

compiled_sources() (
    cd "$root"
    {
        find src CMakeLists.txt setup.py pyproject.toml -type f
        find threadctx -name '*.pyx' -o -name '*.pxd' -o -name '*.h'
    } | sort | xargs cksum | cksum
)

# wheel_folder PREFIX: environments that have the same Python share one.
wheel_folder() {
    local abi
    abi=$("$1/bin/python" -c 'import sysconfig; print(sysconfig.get_config_var("SOABI"))')
    echo "$envs/wheels/$abi${THREADCTX_SANITIZE:+-sanitized}"
}

# build_wheel PREFIX SOURCE
build_wheel() {
    local folder
    folder=$(wheel_folder "$1")
    say "Building threadctx for ${folder##*/}"
    rm -rf "$folder"
    [ "$2" != "$root" ] || rm -rf "$root/build"
    mkdir -p "$THREADCTX_C_CACHE"
    (
        [ ! -x "$1/bin/gcc" ] || export CC=$1/bin/gcc
        "$1/bin/python" -m pip wheel --quiet --no-deps --no-cache-dir -w "$folder" "$2"
    )
    compiled_sources > "$folder/sources"
}

# ensure_wheel PREFIX: unoptimised unless THREADCTX_OPTIMIZE says otherwise, to build sooner.
ensure_wheel() {
    [ "$(cat "$(wheel_folder "$1")/sources" 2>/dev/null)" = "$(compiled_sources)" ] ||
        THREADCTX_OPTIMIZE=${THREADCTX_OPTIMIZE:-0} build_wheel "$1" "$root"
}

# ensure_with_project NAME: also makes it import the checkout, with the compiled parts in place.
ensure_with_project() {
    local prefix=$envs/$1 folder site
    ensure "$1"
    ensure_wheel "$prefix"
    folder=$(wheel_folder "$prefix")
    if cmp -s "$folder/sources" "$prefix/.sources" &&
        "$prefix/bin/python" -c 'import threadctx' 2>/dev/null; then
        return 0
    fi
    pip_in "$prefix" --force-reinstall --no-deps "$folder"/*.whl
    site=$("$prefix/bin/python" -c 'import sysconfig; print(sysconfig.get_path("platlib"))')
    find "$root/threadctx" -name "*.${folder##*/}.so" -delete
    (cd "$site" && find threadctx -name '*.so*' -exec cp --parents --remove-destination -t "$root" {} +)
    rm -rf "${site:?}/threadctx"
    echo "$root" > "$site/threadctx.pth"
    cp "$folder/sources" "$prefix/.sources"
}

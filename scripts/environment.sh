# Sourced by the other scripts, from the repository root.
#   TORCH_VERSION  the torch to install (default 2.13.0)
#   PYTHON         the interpreter that creates .venv (default python3)

# Activates .venv, with torchfuse and the given comma-separated extras installed in it.
use_environment() {
    local extras=$1 torch_version=${TORCH_VERSION:-2.13.0}
    local stamps=.venv/installed/$torch_version-$(cksum <setup.cfg | cut -d' ' -f1)

    if [[ ! -x .venv/bin/pip ]]; then
        "${PYTHON:-python3}" -m venv .venv
    fi
    export VIRTUAL_ENV=$PWD/.venv PATH=$PWD/.venv/bin:$PATH

    [[ -d $stamps ]] || rm -rf .venv/installed
    if [[ ! -e $stamps/$extras ]]; then
        echo "Installing torch $torch_version and torchfuse[$extras] into .venv" >&2
        python -m pip install --quiet "torch==$torch_version" --editable ".[$extras]"
        mkdir -p "$stamps"
        touch "$stamps/$extras"
    fi
}

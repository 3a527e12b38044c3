# Sourced by the scripts: `use_environment EXTRAS` makes the virtual environment and enters it.
# PYTHON chooses the interpreter, CASM_VENV the folder, and CASM_CONSTRAINTS the versions.

root=$(cd "$(dirname "${BASH_SOURCE[0]}")/../.." && pwd)
cd "$root"

use_environment() {
  local venv=${CASM_VENV:-$root/.venv} python=${PYTHON:-python3}
  local constraints=${CASM_CONSTRAINTS:-constraints.txt}
  local stamp=$venv/installed-$1 wanted
  wanted=$(cat pyproject.toml "$constraints" | cksum)
  if [ ! -x "$venv/bin/python" ]; then
    "$python" -c 'import sys; sys.exit(sys.version_info < (3, 11))' || {
      echo "This needs Python 3.11 or later. Set PYTHON to one." >&2
      exit 1
    }
    "$python" -m venv "$venv"
  fi
  if [ "$(cat "$stamp" 2>/dev/null)" != "$wanted" ]; then
    echo "Installing into $venv ..." >&2
    "$venv/bin/python" -m pip install --quiet --disable-pip-version-check \
      --constraint "$constraints" --editable ".[$1]"
    echo "$wanted" >"$stamp"
  fi
  export PATH=$venv/bin:$PATH
}

# `peer NAME PACKAGE...` gives another tool an environment of its own under $tools.
tools=${CASM_TOOLS:-$root/.tools}
peer() {
  if [ ! -e "$tools/$1/installed" ]; then
    python -m venv "$tools/$1"
    "$tools/$1/bin/python" -m pip install --quiet --disable-pip-version-check "${@:2}"
    touch "$tools/$1/installed"
  fi
}

install_dvc3() { peer dvc 'dvc[s3]==3.67.1'; }

# DVC 2 sets no upper bounds on these libraries, and fails with today's releases of some.
install_dvc2() {
  peer dvc2 dvc==2.58.2 dulwich==0.21.7 pygit2==1.14.1 pathspec==0.11.2 fsspec==2023.5.0 'setuptools<80'
}

use_dvc_and_minio() {
  install_dvc3
  if [ ! -x "$tools/s3/bin/s5cmd" ]; then
    micromamba create --yes --quiet --prefix "$tools/s3" --channel conda-forge minio-server s5cmd
  fi
  export CASM_TOOLS=$tools PATH=$PATH:$tools/s3/bin PYTHONPATH=$root/scripts
}

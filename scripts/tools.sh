# Sourced by the other scripts. Installs pinned tools into .tools/, and puts them on PATH.

cd "$(dirname "${BASH_SOURCE[0]}")/.."
tools=$PWD/.tools
export PATH=$tools/venv/bin:$PATH:$tools/conda/bin:$tools/node/node_modules/.bin
export PYTHONPATH=$PWD

# Nothing that these scripts start may reach a real account.
for name in $(compgen -e | grep -E '^(AWS|ALLUVIUM)_' || true); do unset "$name"; done
export AWS_ACCESS_KEY_ID=testing AWS_SECRET_ACCESS_KEY=testing123 AWS_REGION=us-east-1
export AWS_ENDPOINT_URL=http://127.0.0.1:9 AWS_EC2_METADATA_DISABLED=true
export AWS_CONFIG_FILE=/dev/null AWS_SHARED_CREDENTIALS_FILE=/dev/null

install_python_tools() {
  cmp -s scripts/requirements.txt "$tools/venv/requirements.txt" && return
  python3 -m venv "$tools/venv"
  "$tools/venv/bin/pip" install --quiet --disable-pip-version-check -r scripts/requirements.txt
  cp scripts/requirements.txt "$tools/venv/requirements.txt"
}

# Installs just the packages of scripts/NAME.txt into .tools/NAME, which is put on PYTHONPATH only where it is wanted.
install_python_folder() {
  cmp -s "scripts/$1.txt" "$tools/$1/$1.txt" && return
  rm -rf "${tools:?}/$1"
  "$tools/venv/bin/pip" install --quiet --disable-pip-version-check --no-deps --target "$tools/$1" -r "scripts/$1.txt"
  cp "scripts/$1.txt" "$tools/$1/$1.txt"
}

# A server that cannot be had is no failure here: the suites that need it say that they skipped.
install_servers() {
  local installer
  cmp -s scripts/servers.txt "$tools/conda/servers.txt" && return
  installer=$(command -v micromamba || command -v mamba || command -v conda) || return 0
  rm -rf "$tools/conda"
  "$installer" create --quiet --yes --prefix "$tools/conda" --override-channels --channel conda-forge \
    --file scripts/servers.txt >&2 || return 0
  cp scripts/servers.txt "$tools/conda/servers.txt"
}

# Without its dependencies, since it runs on the Java that install_servers brings.
install_trino() {
  local installer
  cmp -s scripts/trino.txt "$tools/trino/trino.txt" && return
  if ! installer=$(command -v micromamba || command -v mamba || command -v conda); then
    echo "Trino comes from conda-forge: install micromamba and run this again" >&2
    return 1
  fi
  rm -rf "$tools/trino"
  "$installer" create --quiet --yes --prefix "$tools/trino" --override-channels --channel conda-forge --no-deps \
    --file scripts/trino.txt >&2
  cp scripts/trino.txt "$tools/trino/trino.txt"
}

install_node_servers() {
  cmp -s scripts/node-servers.txt "$tools/node/node-servers.txt" && return
  command -v npm >/dev/null || return 0
  rm -rf "$tools/node"
  # Without its optional native module, kinesalite keeps its streams in memory.
  xargs npm install --loglevel error --prefix "$tools/node" --no-save --no-package-lock --no-audit --no-fund \
    --ignore-scripts --omit optional <scripts/node-servers.txt >&2 || return 0
  cp scripts/node-servers.txt "$tools/node/node-servers.txt"
}

# Kafka's TLS builds its own OpenSSL, which takes minutes. The system's will do for working on the code.
if pkg-config --atleast-version=3 openssl 2>/dev/null; then export OPENSSL_NO_VENDOR=1; fi

#!/bin/sh
# The installs that the Dockerfiles make, each in a layer of its own.
set -euf # -f, because `package[extra]` is not a file pattern.

locked() {
  python -m pip install --no-cache-dir --disable-pip-version-check --constraint lock.txt "$@"
}

list_requirements() {
  python -c 'import tomllib
with open("pyproject.toml", "rb") as file:
    project = tomllib.load(file)
print(*project["project"]["dependencies"], *project["build-system"]["requires"], sep="\n")' > requirements.txt
}

case $1 in
dependencies)
  python3 -m venv /opt/venv
  list_requirements
  # torch alone comes from its index. Given both indexes at once, pip could take PyPI's CUDA 13 build.
  locked --index-url "$TORCH_INDEX" --no-deps torch
  locked --index-url "$PACKAGE_INDEX" --requirement requirements.txt
  ;;
beside-vllm)
  # vLLM's own packages stay as they are, and torch with its CUDA libraries is shared.
  python3 -m venv --system-site-packages /opt/venv
  list_requirements
  sed -i -E '/^(torch|triton|nvidia|cuda)[^=]*==/d' lock.txt
  python -c 'from importlib.metadata import version; print("torch==" + version("torch"))' >> lock.txt
  locked --index-url "$PACKAGE_INDEX" --requirement requirements.txt
  echo /opt/sft > "$(python -c 'import sysconfig; print(sysconfig.get_path("purelib"))')/sft.pth"
  ;;
scorer)
  # shellcheck disable=SC2086
  [ -z "$SCORER_PACKAGES" ] || locked --index-url "$PACKAGE_INDEX" $SCORER_PACKAGES
  ;;
code)
  locked --no-index --no-deps --no-build-isolation --target /opt/sft .
  install --mode 644 launcher.py /opt/sft
  chmod -R a+rX /opt/sft
  ;;
esac

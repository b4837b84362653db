#!/usr/bin/env bash
# Builds a simulated libtorch_cuda.so, libcuda.so.1 and libnccl.so.2 into OUT_DIR, unless they are up to date.
# A program that finds them first on LD_LIBRARY_PATH runs its CUDA path on the CPU.
#
#   SIMULATED_GPUS        how many devices there are (2)
#   SIMULATED_DRIVER      the driver's version of CUDA (13000)
#   SIMULATED_GPU_COUNTS  a file that gets the counts of waits, copies, operators and device memory at exit
#   SIMULATED_GPU_FAULT   the number of the operator from which on all fail with an ECC error
#   SIMULATED_MIG         if 1, the devices are instances of one card
#   SIMULATED_NCCL_LOG    a file that gets a line for each init, abort and destroy
set -euo pipefail

[ $# -eq 1 ] || { echo "usage: $0 OUT_DIR" >&2; exit 2; }
here=$(dirname "$(realpath "$0")")
torch=$(realpath -m "${LIBTORCH:-$here/../../.libtorch}")
[ -f "$torch/lib/libtorch_cpu.so" ] || { echo "no libtorch in $torch; run \`make setup\`" >&2; exit 1; }
mkdir -p "$1"
cd "$1"

exec 9>.lock
flock 9
stamp=$({ cat "$here"/{*.h,*.cpp,build.sh}; stat -c '%n %s %Y' "$torch/lib/libtorch_cpu.so"; } | sha256sum)
if [ -f libtorch_cuda.so ] && [ -f libnccl.so.2 ] && [ "$(cat .stamp 2>/dev/null)" = "$stamp" ]; then
    exit 0
fi
rm -f .stamp

# The rename leaves the old file whole for programs that have it loaded.
library() {
    local name=$1
    shift
    g++ -std=c++17 -Wall -pipe -shared -fPIC -pthread -fvisibility-inlines-hidden \
        -Wl,-soname,"$name",-z,defs,-z,nodelete -o "$name.new" "$@"
    mv "$name.new" "$name"
}

# One translation unit reads libtorch's headers once, and fixes the order of the registrations.
printf '#include "%s.cpp"\n' devices memory hooks kernels recurrent fallback |
    library libtorch_cuda.so -O0 -DNDEBUG -fvisibility=hidden -iquote "$here" -isystem "$torch/include" \
        -x c++ - -L"$torch/lib" -ltorch_cpu -lc10 -Wl,-rpath,"$torch/lib"
library libnccl.so.2 -O2 "$here/nccl.cpp" -L. -ltorch_cuda -Wl,-rpath,'$ORIGIN'
library libcuda.so.1 "$here/driver.cpp"
echo "$stamp" >.stamp

# Builds a WebAssembly module that exports the header's functions: build_module.sh SOURCES_AND_HEADERS...
. scripts/steps.sh
library=parity_kernels.wasm
begin "$@"

if ! echo '#include <string.h>' | compiler -mexec-model=reactor -x c - -o "$TMPDIR/probe" 2>"$TMPDIR/log"; then
    echo "$NAME: cannot compile with $COMPILER: $(head -n 1 "$TMPDIR/log")" >&2
    exit 1
fi
echo "building $NAME"

# The default stack of 64 KiB is less than a GEMM takes. At the bottom of memory, one that overflows traps.
compile $(printf '%s\n' "$@" | grep '\.c$') $(functions -Wl,--export=NAME) -mexec-model=reactor \
    -Wl,--stack-first,-z,stack-size=1048576 -o "$TMPDIR/partial"
mkdir -p "$folder"
mv -f "$TMPDIR/partial" "$folder/$library"
mv -f "$TMPDIR/inputs" "$folder/inputs"

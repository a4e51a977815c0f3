# Builds the library of one ISA: build_isa.sh required|optional SOURCES_AND_HEADERS...
. scripts/steps.sh
need=$1
shift
begin "$@"

if ! echo '#include <string.h>' | compiler -shared -x c - -o "$TMPDIR/probe" 2>"$TMPDIR/log"; then
    reason="cannot compile with $COMPILER: $(head -n 1 "$TMPDIR/log")"
    if [ "$need" = optional ]; then echo "skipped $NAME: $reason"; exit 0; fi
    echo "$NAME: $reason" >&2
    exit 1
fi
echo "building $NAME"

# Beside each object are the lines of `inputs` that it depends on. It is fresh while all of them are still there.
is_fresh() { [ -f "$1.o" ] && [ -f "$1.inputs" ] && ! grep -qvxF -f "$TMPDIR/inputs" "$1.inputs"; }

sources=$(printf '%s\n' "$@" | sed -n 's/\.c$//p')
set --
for source in $sources; do
    object=$folder/objects/$source
    set -- "$@" "$object.o"
    if is_fresh "$object"; then continue; fi
    compile -c "$source.c" -MMD -MF "$TMPDIR/included" -o "$TMPDIR/object.o"
    printf '%s\n' "$tools" >"$TMPDIR/used"
    awk 'NR == FNR { for (i = 1; i <= NF; i++) { sub(/^\.\//, "", $i); included[$i] } next } NF == 3 && $3 in included' \
        "$TMPDIR/included" "$TMPDIR/inputs" >>"$TMPDIR/used"
    mkdir -p "${object%/*}"
    rm -f "$object.inputs"
    mv -f "$TMPDIR/object.o" "$object.o"
    mv -f "$TMPDIR/used" "$object.inputs"
done

# The dispatching library is made of these.
compiler -r -nostdlib "$@" -o "$TMPDIR/whole.o"
mv -f "$TMPDIR/whole.o" "$folder/objects/whole.o"
finish 'parity_NAME = NAME;' "$@"

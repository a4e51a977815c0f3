# Builds the dispatching library from the objects of the ISAs' own builds, leaving out those that were skipped.
# Each argument is a row of targets.toml, the oldest ISA first: 'NAME NEEDS_TILES FEATURES...'
. scripts/steps.sh
rows=$(printf '%s\n' "$@" | while read -r isa rest; do
    if [ -f "$BUILD/$isa/$library" ]; then echo "$isa $rest"; fi
done)
isas=$(echo "$rows" | cut -d ' ' -f 1)
set --
for isa in $isas; do set -- "$@" "$BUILD/$isa/inputs"; done
[ -f "$folder/libparity_kernels.a" ] || rm -f "$folder/inputs"
begin targets.toml dispatch/* "$@"
echo "building $NAME"

functions >"$TMPDIR/functions.inc"
echo "$rows" | awk '{
    symbol = $1; gsub(/-/, "_", symbol); runs = "true"
    for (i = 3; i <= NF; i++) runs = runs " && cpu." $i
    printf "ISA(\"%s\", parity_functions_%s, %s, %s)\n", $1, symbol, $2, runs
}' >"$TMPDIR/isas.inc"
for source in choose entries table; do compile -I"$TMPDIR" -c "dispatch/$source.c" -o "$TMPDIR/$source.o"; done

# Each ISA's code gets a table of its functions, and keeps no other global name.
objcopy=$(compiler -print-prog-name=objcopy)
for isa in $isas; do
    table=parity_functions_$(echo "$isa" | tr - _)
    compiler -r -nostdlib "$TMPDIR/table.o" "$BUILD/$isa/objects/whole.o" -o "$TMPDIR/isa-$isa.o"
    "$objcopy" --redefine-sym "parity_functions=$table" --keep-global-symbol "$table" "$TMPDIR/isa-$isa.o"
done
compiler -r -nostdlib "$TMPDIR/choose.o" "$TMPDIR/entries.o" "$TMPDIR"/isa-*.o -o "$TMPDIR/parity_kernels.o"
"$objcopy" --localize-hidden "$TMPDIR/parity_kernels.o"

"$(compiler -print-prog-name=ar)" rcs "$TMPDIR/static.a" "$TMPDIR/parity_kernels.o"
mkdir -p "$folder"
mv -f "$TMPDIR/static.a" "$folder/libparity_kernels.a"
finish 'NAME = parity_NAME;' "$TMPDIR/parity_kernels.o" -pthread

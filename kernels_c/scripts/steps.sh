# The steps that both kinds of build take. The Makefile gives these in the environment, the last three as shell words:
#   BUILD, NAME  the build goes into $BUILD/$NAME      COMMAND     the compiler with all of its flags
#   COMPILER     the compiler with the ISA's flags     LINK_FLAGS  what makes a shared library
#
# A build's `inputs` are the compiler's version, the command and the checksum of every source and header, one a line.
# Unlike file times and make's own targets, that survives a new compiler and paths with spaces. Everything is written in
# a temporary folder and then moved, so a build that is killed leaves nothing that looks fresh.
set -e
folder=$BUILD/$NAME
library=libparity_kernels.so

compiler() { eval "$COMPILER \"\$@\""; }
compile() { eval "$COMMAND \"\$@\""; }

# Ends the script if the library was built from these files as they are now.
begin() {
    tools=$(compiler --version 2>&1 || :; printf '%s\n' "$COMMAND")
    inputs=$(printf '%s\n' "$tools" "$LINK_FLAGS"; cksum parity_kernels.h scripts/* "$@")
    if [ -f "$folder/$library" ] && [ "$inputs" = "$(cat "$folder/inputs" 2>/dev/null)" ]; then exit 0; fi
    rm -f "$folder/inputs" "$folder/$library"
    mkdir -p "$BUILD"
    TMPDIR=$(mktemp -d "$BUILD/.$NAME.XXXXXX")
    export TMPDIR
    trap 'rm -rf "$TMPDIR"' EXIT
    trap 'exit 1' HUP INT TERM
    printf '%s\n' "$inputs" >"$TMPDIR/inputs"
}

# Prints the header's functions. With a $1, as that line, in which NAME stands for the name without its prefix.
functions() { compiler -E -P parity_kernels.h | awk -v line="$1" -f scripts/functions.awk; }

# Links the arguments into the library, with a second name for each function as the linker's assignment $1 gives it.
finish() {
    functions "$1" >"$TMPDIR/names.ld"
    shift
    eval "compile \"\$@\" \"\$TMPDIR/names.ld\" $LINK_FLAGS -o \"\$TMPDIR/partial\""
    mv -f "$TMPDIR/partial" "$folder/$library"
    mv -f "$TMPDIR/inputs" "$folder/inputs"
}

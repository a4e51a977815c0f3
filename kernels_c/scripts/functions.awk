# Reads parity_kernels.h after the preprocessor. For each function that has a name without the prefix, prints `line`
# with that name for NAME, or else FUNCTION(type, `return` unless it is void, name, (parameters), (arguments)).
!/^#/ { text = text " " $0 }

END {
    count = split(text, declarations, ";")
    for (i = 1; i <= count; i++) {
        declaration = declarations[i]
        gsub(/[ \t]+/, " ", declaration)
        if (declaration ~ /[{}]|typedef|__attribute__/ || !match(declaration, /[A-Za-z0-9_]+ ?\(/)) continue
        type = substr(declaration, 1, RSTART - 1)
        name = substr(declaration, RSTART, RLENGTH)
        parameters = substr(declaration, RSTART + RLENGTH - 1)
        sub(/ ?\(/, "", name)
        if (name ~ /^parity_/) continue
        if (line != "") {
            filled = line
            gsub(/NAME/, name, filled)
            print filled
            continue
        }
        arguments = parameters
        gsub(/\[[^]]*\]/, "", arguments)
        gsub(/[^(,]*[ *]/, "", arguments)
        sub(/^\(void\)/, "()", arguments)
        printf "FUNCTION(%s, %s, %s, %s, %s)\n", type, type ~ /void $/ ? "" : "return", name, parameters, arguments
    }
}

# Builds $(BUILD)/<isa>/libparity_kernels.so for the ISAs of targets.toml.
#   make                 every ISA whose compiler is here       CC=clang       also for the other architecture
#   make avx2 neon       those ISAs, or an error                WERROR=1       warnings are errors
#   make install ISA=avx2 [PREFIX=/usr/local] [DESTDIR=]        EXTRA_CFLAGS=  goes last

BUILD ?= ../build
PREFIX ?= /usr/local
VERSION := 0.1.0
LIBRARY := libparity_kernels.so

# One pass turns the table into assignments of a word each, such as `ISAS+=avx2` and `isa.avx2.flags+=-mf16c`.
READ_TABLE := { sub(/\#.*/, ""); is_heading = /^\[/; gsub(/\[|\]|",?/, " ") } \
    is_heading { entry = $$1; if (entry ~ /^isa\./) print "ISAS+=" substr(entry, 5) } \
    $$1 ~ /^(title|arch|sources|flags|triple)$$/ { for (i = 3; i <= NF; i++) print entry "." $$1 "+=" $$i }
ISAS :=
$(foreach assignment,$(shell awk '$(READ_TABLE)' targets.toml),$(eval $(assignment)))

HOST_ARCH := $(subst arm64,aarch64,$(shell uname -m))
CC_IS_CLANG := $(findstring clang,$(shell $(CC) --version 2>/dev/null))

# These take an ISA's name.
folders = common ref decoder $(isa.$1.sources)
files = $(sort $(wildcard $(addsuffix /*.$2,$(call folders,$1))))
is_foreign = $(filter-out $(HOST_ARCH),$(isa.$1.arch))
triple = $(architecture.$(isa.$1.arch).triple)
cross_compiler = $(if $(CC_IS_CLANG),$(CC) --target=$(call triple,$1),$(call triple,$1)-gcc)
compiler = $(if $(call is_foreign,$1),$(call cross_compiler,$1),$(CC)) $(isa.$1.flags)

# The compiler's own vectorizer stays off: `_ref` must be scalar, and GCC 12.2 gets Q5_0 loops wrong for VNNI.
# Clang leaves a sanitizer's symbols for the program to supply, so only then may any be undefined.
FLAGS := -std=c11 -O2 -Wall -Wextra $(if $(filter 1,$(WERROR)),-Werror) -ffp-contract=off -fno-math-errno \
    -fno-tree-vectorize -fno-tree-slp-vectorize -fPIC -fvisibility=hidden -shared -Wl,-Bsymbolic \
    -Wl,-soname,$(LIBRARY) $(if $(findstring -fsanitize,$(EXTRA_CFLAGS)),,-Wl,--no-undefined)
command = $(call compiler,$1) $(FLAGS) -I. $(addprefix -I,$(isa.$1.sources)) \
    -DPARITY_IMPL_NAME='"$(isa.$1.title)"' $(call files,$1,c) -lm $(EXTRA_CFLAGS)

quote = '$(subst ','\'',$1)'

# A library is fresh when its `inputs` file still gives the compiler, the command and the checksum of every source
# and header. Unlike file times and make's own targets, that survives a new compiler and paths with spaces.
# $2 is what to do when the ISA's compiler is missing or refuses its flags.
define build
set -e; folder=$(call quote,$(BUILD)/$1); \
inputs=$$($(call compiler,$1) --version 2>&1 || :; echo $(call quote,$(call command,$1)); \
    cksum parity_kernels.h $(call files,$1,[ch])); \
if [ -f "$$folder/$(LIBRARY)" ] && [ "$$inputs" = "$$(cat "$$folder/inputs" 2>/dev/null)" ]; then exit 0; fi; \
rm -f "$$folder/inputs" "$$folder/$(LIBRARY)"; mkdir -p $(call quote,$(BUILD)); \
TMPDIR=$$(mktemp -d $(call quote,$(BUILD)/.$1.XXXXXX)); export TMPDIR; \
trap 'rm -rf "$$TMPDIR"' EXIT; trap 'exit 1' HUP INT TERM; \
if ! echo '#include <string.h>' | $(call compiler,$1) -shared -x c - -o "$$TMPDIR/probe" 2>"$$TMPDIR/log"; then \
    reason="cannot compile with $(strip $(call compiler,$1)): $$(head -n 1 "$$TMPDIR/log")"; $2; fi; \
echo "building $1"; \
$(call command,$1) -o "$$TMPDIR/partial"; \
mkdir -p "$$folder"; mv -f "$$TMPDIR/partial" "$$folder/$(LIBRARY)"; \
printf '%s\n' "$$inputs" >"$$folder/inputs"
endef

OPTIONAL := $(addprefix optional-,$(filter-out scalar,$(ISAS)))
.PHONY: all install $(ISAS) $(OPTIONAL)

all: scalar $(OPTIONAL)

$(ISAS):
	@$(call build,$@,echo "$@: $$reason" >&2; exit 1)

$(OPTIONAL): optional-%:
	@$(call build,$*,echo "skipped $*: $$reason"; exit 0)

installed = $(call quote,$(DESTDIR)$(PREFIX)/$1)

install: $(filter $(ISAS),$(ISA))
	$(if $(filter $(ISAS),$(ISA)),,$(error give ISA= one of: $(ISAS)))
	$(if $(filter-out /%,$(firstword $(PREFIX))),$(error give PREFIX as an absolute path, not $(PREFIX)))
	install -d $(call installed,include) $(call installed,lib/pkgconfig)
	install -m 644 parity_kernels.h $(call installed,include)
	install -m 755 $(call quote,$(BUILD)/$(ISA)/$(LIBRARY)) $(call installed,lib)
	printf '%s\n' $(call quote,prefix=$(PREFIX)) 'Name: parity_kernels' 'Version: $(VERSION)' \
	    'Description: Quantized kernels that match llama.cpp bit for bit, built for $(isa.$(ISA).title)' \
	    'Cflags: -I"$${prefix}/include"' 'Libs: -L"$${prefix}/lib" -lparity_kernels' \
	    >$(call installed,lib/pkgconfig/parity_kernels.pc)

# Builds $(BUILD)/<isa>/libparity_kernels.so for the ISAs of targets.toml.
#   make                 every ISA whose compiler is here       CC=clang       also for the other architecture
#   make avx2 neon       those ISAs, or an error                WERROR=1       warnings are errors
#   make rv64gcv wasm    the ports, which are built only when named
#   make dispatch        one library that holds the host's ISAs and chooses as it runs, shared and static
#   make install [ISA=avx2] [PREFIX=/usr/local] [DESTDIR=]      EXTRA_CFLAGS=  goes last

BUILD ?= ../build
PREFIX ?= /usr/local
VERSION := 0.2.0
LIBRARY := libparity_kernels.so

# One pass turns the table into assignments of a word each, such as `ISAS+=avx2` and `isa.avx2.flags+=-mf16c`.
READ_TABLE := { sub(/\#.*/, ""); is_heading = /^\[/; gsub(/\[|\]|",?/, " ") } \
    is_heading { entry = $$1; if (entry ~ /^isa\./) print "ISAS+=" substr(entry, 5) } \
    is_heading && sub(/^port\./, "isa.", entry) { print "PORTS+=" substr(entry, 5) } \
    $$1 ~ /^(title|arch|sources|flags|features|needs_tiles|model|triple)$$/ { for (i = 3; i <= NF; i++) print entry "." $$1 "+=" $$i }
ISAS :=
PORTS :=
$(foreach assignment,$(shell awk '$(READ_TABLE)' targets.toml),$(eval $(assignment)))

HOST_ARCH := $(subst arm64,aarch64,$(shell uname -m))
CC_IS_CLANG := $(findstring clang,$(shell $(CC) --version 2>/dev/null))

# These take an ISA's name.
folders = common ref decoder $(isa.$1.sources)
files = $(sort $(wildcard $(addsuffix /*.$2,$(call folders,$1))))
is_foreign = $(filter-out $(HOST_ARCH),$(isa.$1.arch))
triple = $(architecture.$(isa.$1.arch).triple)
is_module = $(filter wasm32,$(isa.$1.arch))
clang = $(if $(CC_IS_CLANG),$(CC),$(if $(call is_module,$1),clang))
cross_compiler = $(if $(call clang,$1),$(call clang,$1) --target=$(call triple,$1),$(call triple,$1)-gcc)
compiler = $(if $(call is_foreign,$1),$(call cross_compiler,$1),$(CC)) $(isa.$1.flags)

# The compiler's own vectorizer stays off: `_ref` must be scalar, and GCC 12.2 gets Q5_0 loops wrong for VNNI.
# Clang leaves a sanitizer's symbols for the program to supply, so only then may any be undefined.
FLAGS := -std=c11 -O2 -Wall -Wextra $(if $(filter 1,$(WERROR)),-Werror) -ffp-contract=off -fno-math-errno \
    -fno-tree-vectorize -fno-tree-slp-vectorize -fPIC -fvisibility=hidden $(if $(CC_IS_CLANG),-Qunused-arguments) -I. \
    $(if $(findstring -ffp-,$(EXTRA_CFLAGS)),,-DPARITY_CONTRACTION_IS_OFF)
LINK_FLAGS := -shared -Wl,-Bsymbolic -Wl,-soname,$(LIBRARY) -lm \
    $(if $(findstring -fsanitize,$(EXTRA_CFLAGS)),,-Wl,--no-undefined)
command = $(call compiler,$1) $(FLAGS) $(addprefix -I,$(isa.$1.sources)) \
    -DPARITY_IMPL_NAME='"$(isa.$1.title)"' $(EXTRA_CFLAGS)

quote = '$(subst ','\'',$1)'

# What scripts/steps.sh wants to know about the build $1.
settings = BUILD=$(call quote,$(BUILD)) NAME=$1 COMPILER=$(call quote,$(strip $(call compiler,$1))) \
    COMMAND=$(call quote,$(call command,$1)) LINK_FLAGS=$(call quote,$(LINK_FLAGS))

MODELS := $(foreach isa,$(ISAS),$(isa.$(isa).model))
DISPATCHED := $(foreach isa,$(filter-out $(MODELS),$(ISAS)),$(if $(call is_foreign,$(isa)),,$(isa)))
optional = $(patsubst optional-scalar,scalar,$(addprefix optional-,$1))
OPTIONAL := $(addprefix optional-,$(ISAS))
PORTED := $(foreach port,$(PORTS),$(if $(isa.$(port).sources),$(port)))
.PHONY: all dispatch install $(ISAS) $(PORTED) $(OPTIONAL)

all: $(call optional,$(ISAS))

$(ISAS) $(PORTED):
	@$(call settings,$@) sh scripts/$(if $(call is_module,$@),build_module.sh,build_isa.sh required) $(call files,$@,[ch])

$(OPTIONAL): optional-%:
	@$(call settings,$*) sh scripts/build_isa.sh optional $(call files,$*,[ch])

dispatch: $(call optional,$(DISPATCHED))
	@$(call settings,dispatch) sh scripts/build_dispatch.sh \
	    $(foreach isa,$(DISPATCHED),'$(isa) $(or $(isa.$(isa).needs_tiles),false) $(isa.$(isa).features)')

installed = $(call quote,$(DESTDIR)$(PREFIX)/$1)

CHOSEN := $(or $(ISA),dispatch)
INSTALLABLE := $(filter dispatch $(ISAS),$(CHOSEN))
CMAKE_FOLDER := lib/cmake/parity_kernels

install: $(INSTALLABLE)
	$(if $(INSTALLABLE),,$(error leave out ISA=, or give one of: $(ISAS)))
	$(if $(filter-out /%,$(firstword $(PREFIX))),$(error give PREFIX as an absolute path, not $(PREFIX)))
	install -d $(call installed,include) $(call installed,lib/pkgconfig) $(call installed,$(CMAKE_FOLDER))
	install -m 644 parity_kernels.h $(call installed,include)
	install -m 755 $(call quote,$(BUILD)/$(CHOSEN)/$(LIBRARY)) $(call installed,lib)
	$(if $(filter dispatch,$(CHOSEN)),install -m 644 $(call quote,$(BUILD)/dispatch/libparity_kernels.a) $(call installed,lib))
	install -m 644 cmake/parity_kernels-config.cmake $(call installed,$(CMAKE_FOLDER))
	sed 's/@VERSION@/$(VERSION)/' cmake/parity_kernels-config-version.cmake.in \
	    >$(call installed,$(CMAKE_FOLDER)/parity_kernels-config-version.cmake)
	printf '%s\n' $(call quote,prefix=$(PREFIX)) 'Name: parity_kernels' 'Version: $(VERSION)' \
	    'Description: Quantized kernels that match llama.cpp bit for bit, built for $(or $(isa.$(CHOSEN).title),any $(HOST_ARCH) CPU)' \
	    'Cflags: -I"$${prefix}/include"' 'Libs: -L"$${prefix}/lib" -lparity_kernels' 'Libs.private: -lm -pthread' \
	    >$(call installed,lib/pkgconfig/parity_kernels.pc)

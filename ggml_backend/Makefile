# Builds $(BUILD)/ggml/libggml-parity.so from our kernels and the headers in LLAMA_SOURCE. It links no library of ggml's.
# CC, WERROR=1 and EXTRA_CFLAGS are as for the kernels, which get them too.
BUILD ?= ../build
quote = '$(subst ','\'',$1)'
GGML = $(call quote,$(LLAMA_SOURCE)/ggml)
OUT = $(call quote,$(BUILD)/ggml)

# ggml fixes the callbacks' parameters, and most of them go unused.
FLAGS := -std=c11 -D_GNU_SOURCE -O2 -Wall -Wextra -Wno-unused-parameter $(if $(filter 1,$(WERROR)),-Werror) \
    -ffp-contract=off -fPIC -fvisibility=hidden -pthread -shared -Wl,--exclude-libs,ALL -I. -I../kernels_c

.PHONY: all
all:
	@test -f $(GGML)/src/ggml-backend-impl.h || \
	    { echo LLAMA_SOURCE=$(call quote,$(LLAMA_SOURCE)) is not a source tree of llama.cpp: it has no ggml/src/ggml-backend-impl.h >&2; exit 2; }
	@$(MAKE) --no-print-directory -C ../kernels_c dispatch BUILD=$(call quote,$(BUILD))
	@mkdir -p $(OUT)
	@$(CC) $(FLAGS) -isystem $(GGML)/include -isystem $(GGML)/src $(wildcard *.c invariant/*.c ops/*.c) \
	    $(call quote,$(BUILD)/dispatch/libparity_kernels.a) -lm -ldl $(EXTRA_CFLAGS) -o $(OUT)/partial.so
	@mv -f $(OUT)/partial.so $(OUT)/libggml-parity.so

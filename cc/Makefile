# The native build. setup.py runs `libraries`; the top Makefile runs `tests`.
OUT ?= ../build/native
# For what depends on the versions of Python and nanobind.
PYTHON_OUT ?= $(OUT)/python
CXX ?= c++
CXXFLAGS ?= -O3
ifdef SANITIZE
override CXXFLAGS := -O1 -g1 -fsanitize=$(SANITIZE) -fno-sanitize-recover=all
endif

# No fused multiply-add: the portable and the AVX2 paths then give the same bits.
FLAGS = -std=c++17 -fPIC -pthread -Wall -Wextra -ffp-contract=off -fno-math-errno \
        -fno-trapping-math -fno-semantic-interposition -I.. -MMD -MP $(CXXFLAGS)
LINK = $(CXX) -pthread $(CXXFLAGS) $(LDFLAGS)
WITH_CORE = -L$(OUT) -ltf_ps_core -Wl,-rpath,'$$ORIGIN'

objects = $(patsubst %.cc,$(OUT)/%.o,$(wildcard $(1)))
CORE = $(call objects,$(addsuffix /*.cc,base disk table table/rows table/update table/tiering serving embedding socket net replication client server server/wal parsers word2vec))
OPS = $(call objects,ops/*.cc)
BINDINGS = $(patsubst python/%.cc,$(PYTHON_OUT)/%.o,$(wildcard python/*.cc)) $(PYTHON_OUT)/nanobind.o
TESTS = $(patsubst ../%.cc,$(OUT)/%.o,$(wildcard ../tests/cc/*.cc))

.PHONY: libraries tests
libraries: $(OUT)/libtf_ps_core.so $(OUT)/libtf_ps_ops.so $(PYTHON_OUT)/_native.so

tests: $(OUT)/tests/run

$(OUT)/libtf_ps_core.so: $(CORE)
	@$(LINK) -shared -Wl,-soname,libtf_ps_core.so $^ -ldl -o $@

# Linking against an empty library of TensorFlow's name records the need for it without its symbol
# versions, which differ between releases.
$(OUT)/libtf_ps_ops.so: $(OPS) $(OUT)/libtf_ps_core.so
	@$(CXX) -shared -Wl,-soname,libtensorflow_framework.so.2 -x c++ /dev/null -o $(OUT)/empty.so
	@$(LINK) -shared $(OPS) $(WITH_CORE) -Wl,--no-as-needed $(OUT)/empty.so -o $@

$(PYTHON_OUT)/_native.so: $(BINDINGS) $(OUT)/libtf_ps_core.so
	@$(LINK) -shared -Wl,--gc-sections $(BINDINGS) $(WITH_CORE) -o $@

$(BINDINGS): FLAGS += -O1 -fvisibility=hidden -fno-strict-aliasing -ffunction-sections -DNDEBUG \
    $(PYTHON_FLAGS) -isystem '$(PYTHON_INCLUDE)' -isystem $(PYTHON_OUT)/nanobind/include \
    -isystem $(PYTHON_OUT)/nanobind/ext/robin_map/include

$(PYTHON_OUT)/nanobind.o:
	@$(CXX) $(FLAGS) -w -c $(PYTHON_OUT)/nanobind/src/nb_combined.cpp -o $@

$(PYTHON_OUT)/%.o: python/%.cc Makefile
	@echo "compiling cc/$<"
	@$(CXX) $(FLAGS) -c $< -o $@

$(OUT)/tests/run: $(TESTS) $(CORE)
	$(LINK) $^ -ldl -o $@

$(OUT)/tests/%.o: ../tests/%.cc Makefile
	@mkdir -p $(@D)
	$(CXX) $(FLAGS) -c $< -o $@

$(OUT)/%.o: %.cc Makefile
	@mkdir -p $(@D)
	@echo "compiling cc/$<"
	@$(CXX) $(FLAGS) -c $< -o $@

-include $(patsubst %.o,%.d,$(CORE) $(OPS) $(BINDINGS) $(TESTS))

# Builds and tests RE2, a C++ library, from Debian's source package.
#
#   apt install g++ dpkg-dev python3-six unicode-data
#   ./fetch && yurt run
#
# Nothing declares its memory. yurt learns what each compiler needs, and runs as many as fit.
vars:
  flags: -O3 -g -DNDEBUG

x-sources: &sources
  inputs: [source/re2, source/util]

jobs:
  tables:
    <<: *sources
    matrix: {script: {glob: source/re2/make_*}}
    run: |
      mkdir -p obj/source/re2
      PYTHONDONTWRITEBYTECODE=1 "$MATRIX_SCRIPT" >"obj/$MATRIX_SCRIPT.cc"
      g++ $VAR_FLAGS -Isource -c "obj/$MATRIX_SCRIPT.cc" -o "obj/$MATRIX_SCRIPT.o"
    outputs: ["obj/${{ matrix.script }}.o"]

  compile:
    <<: *sources
    matrix:
      file:
        glob: [source/re2/*.cc, source/re2/testing/*.cc, source/util/*.cc]
        exclude: [source/**/*_test.cc, source/**/*benchmark.cc, source/util/fuzz.cc]
    run: |
      mkdir -p "obj/${MATRIX_FILE%/*}"
      g++ $VAR_FLAGS -Isource -c "$MATRIX_FILE" -o "obj/$MATRIX_FILE.o"
    outputs: ["obj/${{ matrix.file }}.o"]

  test:
    <<: *sources
    needs: [tables, compile]
    matrix:
      name: [
        charclass, compile, filtered_re2, mimics_pcre, parse, possible_match, re2, re2_arg, regexp,
        required_prefix, search, set, simplify, string_generator,
      ]
    run: |
      mkdir -p bin
      g++ $VAR_FLAGS -Isource -pthread -o "bin/$MATRIX_NAME" \
        "source/re2/testing/${MATRIX_NAME}_test.cc" $(find obj -name '*.o')
      "bin/$MATRIX_NAME"
    timeout: 10m

def test_what_is_built_ahead_of_time_is_not_built_again(python, tmp_path, quick_compiler):
    cache = tmp_path / "a cache"
    compiler = quick_compiler(f'echo "$@" > {tmp_path}/flags')
    first = python.run(
        "-m", "memwatch", "build", "--strict", MEMWATCH_CACHE_DIR=cache, CXX=compiler
    )
    assert {"-Wall", "-Werror"} <= set((tmp_path / "flags").read_text().split())
    (library,) = cache.glob("*.so")
    assert first.stdout.endswith(f" s: {library}\n")
    second = python.run("-m", "memwatch", "build", MEMWATCH_CACHE_DIR=cache, CXX="false")
    assert second.stdout == f"Already built: {library}\n"


def test_no_compiler_is_a_clear_error(python, tmp_path):
    variables = {"MEMWATCH_CACHE_DIR": tmp_path / "cache", "CXX": "no-such-compiler"}
    done = python.run("-m", "memwatch", "build", status=1, **variables)
    assert done.stderr.startswith(
        "Error: No C++ compiler: CXX='no-such-compiler' names no program."
    )

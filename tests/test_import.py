from support import run_python


def test_windows_is_refused_at_import():
    code = """
        import sys
        sys.platform = "win32"
        try:
            import miniflow
        except ImportError as error:
            print(error)
    """
    assert "does not run on Windows" in run_python(code)


def test_no_optional_package_is_imported():
    code = "import sys, miniflow; print({'cupy', 'mpi4py', 'pandas', 'pyarrow', 'torch'} & {*sys.modules})"
    assert run_python(code) == "set()"

import pytest

from aes import AesError, load_cases


@pytest.fixture
def load(in_project):
    """The cases of these files, by id. Text alone is cases/suite.yaml."""

    def load(text=None, **files):
        for name, content in ({"suite.yaml": text} if text else {}).items() | files.items():
            in_project.write(f"cases/{name}", content)
        return {case.id: case for case in load_cases()}

    return load


@pytest.fixture
def refusal(load):
    """The lines of the error that these files get."""

    def refusal(text=None, **files):
        with pytest.raises(AesError) as caught:
            load(text, **files)
        return str(caught.value).splitlines()

    return refusal

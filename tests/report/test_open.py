import sys

from tests.report.samples import ECHO, check


def test_open_gives_the_browser_the_page(project):
    project.agent(ECHO)
    project.cases(check("fine"))
    project.aes("run")
    project.write("browser.py", "import sys; print(sys.argv[1], file=open('opened.txt', 'a'))")
    env = {"BROWSER": f"{sys.executable} browser.py %s"}
    assert project.aes("report", "--open", env=env).code == 0
    assert project.aes("report", "--open", "-o", "mine.html", env=env).code == 0
    pages = [project.path / ".aes/report.html", project.path / "mine.html"]
    assert project.read("opened.txt").split() == [page.as_uri() for page in pages]
    assert all("1 of 1 passed" in page.read_text() for page in pages)

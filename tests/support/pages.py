"""Takes the page of `why --html` apart."""

from html.parser import HTMLParser

HOSTILE = "</title></pre>\"'><script>document.title='run'</script><img src=x>&amp;\x1b[2J"


class Page(HTMLParser):
    def __init__(self, source):
        super().__init__()
        self.elements, self.text = [], ""
        self.feed(source)

    def handle_starttag(self, tag, attributes):
        self.elements.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.text += data

    def all(self, tag, style=None):
        return [
            each
            for name, each in self.elements
            if name == tag and style in (None, each.get("class"))
        ]

    def assert_inert(self):
        assert not {name for name, _ in self.elements} & {"script", "img", "a", "link", "iframe"}
        names = {name for _, attributes in self.elements for name in attributes}
        assert not [each for each in names if each.startswith(("on", "src", "href", "style"))]
        assert self.all("meta")[1]["content"].startswith("default-src 'none'; style-src 'sha256-")

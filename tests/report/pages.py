"""Reads a view back as a browser, a CI server or GitHub would."""

from html.parser import HTMLParser
from xml.etree.ElementTree import Element, SubElement

from markdown_it import MarkdownIt


class _Tree(HTMLParser):
    def __init__(self):
        super().__init__()
        self.open = [Element("document")]

    def handle_starttag(self, tag, attributes):
        element = SubElement(self.open[-1], tag, dict(attributes))
        self.open += [] if tag in ("meta", "br") else [element]

    def handle_endtag(self, tag):
        assert self.open.pop().tag == tag

    def handle_data(self, data):
        SubElement(self.open[-1], "data").text = data


def parse_html(text):
    tree = _Tree()
    tree.feed(text)
    (document,) = tree.open
    return document


def parse_markdown(text):
    return parse_html(MarkdownIt("commonmark").enable(["table", "strikethrough"]).render(text))


def text_of(element):
    return "".join(element.itertext())


def rows_of(table):
    return [[text_of(cell).strip() for cell in row if cell.tag in ("th", "td")] for row in table.iter("tr")]


def outline(document):
    """Its elements and the names of their attributes, without any text."""
    return [(it.tag, sorted(it.attrib)) for it in document.iter() if it.tag != "data"]

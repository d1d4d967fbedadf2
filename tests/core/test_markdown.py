"""Users' text stays text in Markdown, as a parser reads it."""

from hypothesis import given
from hypothesis import strategies as st
from markdown_it import MarkdownIt

from reslens.core.escaping import markdown_table, markdown_text, visible

PARSER = MarkdownIt("commonmark").enable(["table", "strikethrough"])
PIECES = [*"\\`*_[]()<>|~&$#-+=!.:@ \n1aé", "    ", "<b>", "&amp;", "1. ", "---", "http://a.b"]


def texts_in(markdown):
    blocks = PARSER.parse(markdown)
    inline = [block.children for block in blocks if block.type == "inline"]
    assert all(part.type == "text" for parts in inline for part in parts)
    texts = ["".join(part.content for part in parts) for parts in inline]
    return blocks[0].type, [text.replace("\N{WORD JOINER}", "") for text in texts]


@given(st.lists(st.sampled_from(PIECES), max_size=8).map("".join).filter(str.strip))
def test_any_text_reads_back_as_a_paragraph_and_as_a_cell(text):
    plain, escaped = visible(text).strip(), markdown_text(text)
    assert texts_in(escaped) == ("paragraph_open", [plain])
    assert texts_in(markdown_table(["a"], [[escaped]])) == ("table_open", ["a", plain])


def test_it_notifies_nobody_and_links_nowhere():
    escaped = markdown_text("ask @team about #12 at https://a.b or www.a.b")
    assert not any(active in escaped for active in ("@team", "#12", "s://", "www."))
    escaped = markdown_text("é@team 请@crew help@a.example gh-12")
    assert not any(active in escaped for active in ("@team", "@crew", "@a.", "gh-12"))
    assert markdown_text("pythia@step1000, top_p -0.5") == "pythia@step1000, top_p -0.5"

from tests.caffe2.operator_table import PAGE, current_page


def test_the_table_in_the_docs_is_current():
    assert PAGE.read_text(encoding="utf-8") == current_page(), "run python -m tests.caffe2.operator_table"

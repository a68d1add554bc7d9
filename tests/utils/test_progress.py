import io
import logging
import sys

from cuvee.utils.progress import log_info, log_warning, quietly


def test_messages_reach_the_cuvee_logger_and_standard_error(capsys, caplog):
    log_info("100% read")
    assert capsys.readouterr() == ("", "100% read\n")
    assert caplog.record_tuples == [("cuvee", logging.INFO, "100% read")]


def test_quietly_suppresses_only_informational_messages(capsys):
    with quietly(), quietly(False):
        log_info("info")
        log_warning("warning")
    assert capsys.readouterr().err == "warning\n"


def test_logger_level_applies(capsys, caplog):
    with caplog.at_level(logging.WARNING, "cuvee"):
        log_info("info")
    assert capsys.readouterr().err == ""


def test_console_handler_of_the_application_shows_each_message_once(capsys, monkeypatch):
    handler = logging.StreamHandler(sys.stderr)
    handler.setFormatter(logging.Formatter("%(name)s: %(message)s"))
    monkeypatch.setattr(logging.root, "handlers", [handler])
    log_info("info")
    assert capsys.readouterr().err == "cuvee: info\n"


def test_handler_on_the_cuvee_logger_replaces_the_default_output(capsys, monkeypatch):
    logger, stream = logging.getLogger("cuvee"), io.StringIO()
    monkeypatch.setattr(logger, "handlers", [*logger.handlers, logging.StreamHandler(stream)])
    log_info("info")
    assert (stream.getvalue(), capsys.readouterr().err) == ("info\n", "")

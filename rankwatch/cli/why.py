"""`rankwatch why`. What only some of its forms need is imported late, since it must start fast."""

import sys
from argparse import Namespace

from rankwatch.cli.lookup import REPLYING, ask_why, own_store
from rankwatch.cli.output import as_json, paint_for, show
from rankwatch.model.errors import BadRequest
from rankwatch.model.messages import msg
from rankwatch.model.report import Report
from rankwatch.model.requests import Why
from rankwatch.render.language import catalogue


def main(arguments: Namespace) -> None:
    if arguments.hosts == REPLYING:
        from rankwatch.cli.hosts.remote import reply_to_the_asker

        reply_to_the_asker()
    elif arguments.html is not None:
        from rankwatch.cli.page import check_target, write_page

        check_target(arguments.html)
        write_page(_explain(arguments), arguments.html)
    elif arguments.json:
        show(as_json(_explain(arguments)), sys.stdout)
    else:
        from rankwatch.render.answer import render_answer, which_job

        report = _explain(arguments)
        show(render_answer(report, paint_for(sys.stdout), which_job(report)), sys.stdout)


def _explain(arguments: Namespace) -> Report:
    if arguments.bundle is not None:
        from rankwatch.cli.bundle import explain_bundle

        return explain_bundle(arguments)
    translates = not arguments.json and catalogue() is not None
    if arguments.hosts is not None or arguments.hostfile is not None:
        from rankwatch.cli.hosts import why_across_nodes

        return why_across_nodes(arguments, translates)
    if arguments.timeout:
        raise BadRequest(
            msg("--timeout is how long to wait for other nodes; give --hosts or --hostfile too")
        )
    if arguments.log is not None:
        from rankwatch.cli.logs import explain_log

        return explain_log(arguments.log, own_store)
    if arguments.job is not None:
        from rankwatch.cli.by_name import why_job

        report = why_job(arguments.job, translates)
    else:
        report = ask_why(Why(arguments.pid, None))
    if not translates:
        return report
    from rankwatch.cli.old_records import translatable

    return translatable(report)

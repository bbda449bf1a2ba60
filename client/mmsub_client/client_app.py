"""The Flower ClientApp: it hands each round to the gate."""

from collections.abc import Callable

from flwr.app import Array, ArrayRecord, Context, Error, Message, RecordDict
from flwr.clientapp import ClientApp

from mmsub._util.errors import MmsubError
from mmsub._util.progress import log
from mmsub.deployment.protocol import FAREWELL
from mmsub.federation.refusal import Code, Refusal
from mmsub.federation.wire import Frames
from mmsub_client.gate.gate import Gate


def build_client_app(
    gate_for: Callable[[Context], Gate],
    *,
    on_farewell: Callable[[Context, bytes], None] = lambda context, agreement: None,
) -> ClientApp:
    """`on_farewell` is given the fingerprint of a run that the coordinator says is over."""
    app = ClientApp()

    @app.query(FAREWELL)
    def take_leave(message: Message, context: Context) -> Message:
        try:
            on_farewell(context, _frames(message)[0])
        except Exception:
            log.exception("Could not close the run")
        return Message(RecordDict(), reply_to=message)

    @app.query()
    def answer(message: Message, context: Context) -> Message:
        gate = None
        # Flower would send an exception's text to the coordinator, and it may name a patient.
        try:
            gate = gate_for(context)
            arrays = {
                str(index): Array("uint8", (len(frame),), "bytes", frame)
                for index, frame in enumerate(gate.reply(_frames(message)))
            }
            return Message(RecordDict({"frames": ArrayRecord(arrays)}), reply_to=message)
        except Refusal as refusal:
            code = refusal.code
            if code is not Code.MISSING_BUNDLE:
                log.error("Refused a round: %s", refusal)
        except MmsubError as error:
            code = Code.FAILED
            log.error("Could not answer a round: %s", error)
        except Exception:
            code = Code.FAILED
            log.exception("Could not answer a round")
        try:
            if gate:
                gate.record_refusal(code)
        except OSError:
            log.exception("Could not write the audit log")
        return Message(Error(int(code), code.text), reply_to=message)

    return app


def _frames(message: Message) -> Frames:
    return [array.data for array in message.content.array_records["frames"].values()]

"""Application-layer analyzers: the meter's batches in, columnar records (dns, http, ssl, ...) out.

Run the stage on a capture:

    from sensord.analyzers.stage import analyze_capture
    for batches in analyze_capture("traffic.pcap"):  # {"dns": RecordBatch, ...}; types without rows are absent
        if "dns" in batches:
            print(batches["dns"].to_frame())

or, in an engine, with one `AnalyzerStage` per meter:

    meter, stage = Meter(CONNECTION, limits, emit_stream_events=True), AnalyzerStage(limits)
    for flows in meter.process_batches(packet_batches):
        batches = stage.analyze_batch(flows)

`registry.RECORD_TYPES` maps each log path to its `schema.RecordType`. `batches.RecordBatch` documents the layout.

To add an analyzer, write one module (`dns.py` is the example) and add its ANALYZER to `registry.ANALYZERS`:

1. Declare its records with `schema.RecordType` and `schema.Column`. `ts`, `uid` and the endpoints are implicit.
2. Declare its per-connection state as an aligned dtype of at most `connections.STATE_BYTES`. It starts zeroed, and
   its `heap.TEXT` fields, which must be at multiples of 8 bytes (declare them first), are freed automatically.
3. Write its kernel. The arguments are the context, the states, and one row pool per entry of `record_types`:

       @kernel
       def _analyze_connections(context: Context, states: Array, rows: Array) -> None:
           dispatch_events(context, states, _parse_event, (rows,))

       @jit_helper
       def _parse_event(cursor: Record, heap: Array, data: Array, state: Record, rows: Array) -> int: ...

   `cursor` has `event`, `time`, `is_client`, `is_tcp`, `is_midstream`, `orig_p`, `resp_p`, `gap_length` and
   `resume_offset`. For each `cursor.event` (constants in `streams.py`), `_parse_event` gets and returns:

   DATA  `data` is one UDP datagram, or the unconsumed, ordered bytes of one TCP direction. Return the number of bytes
         consumed; the rest is presented again. A count above `len(data)` skips later bytes without copying them.
         NEED_MORE (0) buffers `data`, up to MAX_MESSAGE_BYTES; the first `cursor.resume_offset` bytes were presented
         before. REJECT offers `data` to the other analyzers. STOP ignores the rest of the connection.
         Call `hand_over(cursor)` before returning a count to detect the protocol anew (STARTTLS, CONNECT).
   GAP   `data` is the incomplete message, possibly empty, that precedes `cursor.gap_length` missing bytes (0 at the
         end of the connection or at MAX_MESSAGE_BYTES). It is then discarded. Return 0, or the message's total
         length to resume after it. A gap within skipped bytes is not reported.
   END   The connection has ended or left this analyzer. Emit or discard every open row. The result is ignored.

4. Create a row with `index = rows.open_row(cursor, rows)`: all columns start missing. Assign integers directly, and
   text with `heap.set_text(heap, rows[index].name, data, start, end)` or `heap.append_*`. Keep `index` in the state
   (0 is never a row) for as long as needed, or queue rows through their `next` field, then call `rows.emit_row` or
   `rows.discard_row`. Read bytes only with `capture.wire` and `scanning`, which check bounds.
5. Declare `ANALYZER = analyzer.Analyzer(name, kernel, state dtype, record types, signatures)`.

A nested protocol is a plain routine that takes `cursor`, `heap`, a slice of `data` and its row pool; the outer
analyzer lists the nested record type in its own `record_types`. Work that needs a Python library (hashes,
certificates) belongs in a `RecordType.create_postprocessor`, which runs once per batch; with a `ColumnCache`, Python
runs only for new values.
"""

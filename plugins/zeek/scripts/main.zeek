##! Follows sensord's notice.log (TSV) and raises each row as a Notice.
##!
##! The Raw reader is used because it reopens a rotated file and the ASCII reader does not. It needs Zeek 5.1.

@load base/frameworks/cluster
@load base/frameworks/input
@load base/frameworks/notice

module Sensord;

export {
	redef enum Notice::Type += {
		Port_Scan,
		Host_Sweep,
		Syn_Flood,
		Udp_Flood,
		Icmp_Flood,
		Amplification,
		Http_Flood,
		Slow_Dos,
		Brute_Force,
		Web_Attack,
		Lateral_Movement,
		Botnet_C2,
		Dns_Tunnel,
		Icmp_Tunnel,
		Exfiltration,
		Spoofing,
		Ics_Attack,
		Novel,
		## A family that was taught, or a plugin's notice.
		Other,
	};

	## The notice.log in sensord's output folder.
	const notice_log = "/var/log/sensord/notice.log" &redef;

	## The reader starts at the top of the file. Rows older than this are passed over.
	const max_age = 1hr &redef;
}

type Line: record {
	text: string;
};

## The column names from the last "#fields" line.
global column_names: vector of string;

const notes: table[string] of Notice::Type = {
	["Sensord::Port_Scan"] = Port_Scan,
	["Sensord::Host_Sweep"] = Host_Sweep,
	["Sensord::Syn_Flood"] = Syn_Flood,
	["Sensord::Udp_Flood"] = Udp_Flood,
	["Sensord::Icmp_Flood"] = Icmp_Flood,
	["Sensord::Amplification"] = Amplification,
	["Sensord::Http_Flood"] = Http_Flood,
	["Sensord::Slow_Dos"] = Slow_Dos,
	["Sensord::Brute_Force"] = Brute_Force,
	["Sensord::Web_Attack"] = Web_Attack,
	["Sensord::Lateral_Movement"] = Lateral_Movement,
	["Sensord::Botnet_C2"] = Botnet_C2,
	["Sensord::Dns_Tunnel"] = Dns_Tunnel,
	["Sensord::Icmp_Tunnel"] = Icmp_Tunnel,
	["Sensord::Exfiltration"] = Exfiltration,
	["Sensord::Spoofing"] = Spoofing,
	["Sensord::Ics_Attack"] = Ics_Attack,
	["Sensord::Novel"] = Novel,
};

## Decodes the escapes of a TSV cell, "\\" and "\xNN", by rewriting them as percent-encoding.
function unescape_cell(cell: string): string
	{
	local encoded = subst_string(cell, "%", "%25");
	encoded = subst_string(encoded, "\\\\", "%5c");
	return unescape_URI(subst_string(encoded, "\\x", "%"));
	}

## Returns the cells that are set, by column name.
function parse_row(cells: vector of string): table[string] of string
	{
	local row: table[string] of string = table();

	for ( index in cells )
		if ( cells[index] != "-" )
			row[column_names[index]] = cells[index] == "(empty)" ? "" : unescape_cell(cells[index]);

	return row;
	}

function raise_notice(row: table[string] of string, line: string)
	{
	if ( current_time() - double_to_time(to_double(row["ts"])) > max_age )
		return;

	local kind = row["note"] in notes ? notes[row["note"]] : Other;
	# Zeek suppresses notices with an equal note and identifier. The hash makes each escalation distinct.
	local info = Notice::Info($note=kind, $msg=row["msg"], $identifier=cat(row["incident_id"], "-", sha256_hash(line)));

	if ( "sub" in row )
		info$sub = row["sub"];
	if ( "src" in row )
		info$src = to_addr(row["src"]);
	if ( "dst" in row )
		info$dst = to_addr(row["dst"]);
	if ( "n" in row )
		info$n = to_count(row["n"]);
	if ( "p" in row && "proto" in row && ( row["proto"] == "tcp" || row["proto"] == "udp" ) )
		info$p = count_to_port(to_count(row["p"]), row["proto"] == "tcp" ? tcp : udp);

	NOTICE(info);
	}

event Sensord::line_read(description: Input::EventDescription, change: Input::Event, line: Line)
	{
	local cells = split_string(line$text, /\t/);

	if ( starts_with(line$text, "#fields\t") )
		column_names = cells[1:];
	else if ( starts_with(line$text, "#") )
		return;
	else if ( |cells| == |column_names| )
		raise_notice(parse_row(cells), line$text);
	else
		Reporter::warning(fmt("%s: skipped a row with %d cells, expected %d (is the log in TSV format?)",
		    notice_log, |cells|, |column_names|));
	}

event zeek_init()
	{
	if ( Cluster::is_enabled() && Cluster::local_node_type() != Cluster::MANAGER )
		return;

	Input::add_event([$source=notice_log, $name="sensord", $fields=Line, $ev=Sensord::line_read,
	    $want_record=T, $reader=Input::READER_RAW, $mode=Input::STREAM]);
	}

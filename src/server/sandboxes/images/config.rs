//! What an image's configuration says of how to run it.

use serde_json::Value;

use crate::base::json::text;
use crate::base::text::one_line;
use crate::protocol::image::Start;

/// A longer command would crowd the reply out.
const MAX_COMMAND: usize = 4000;
const MAX_PORTS: usize = 50;

pub fn strings(config: &Value, pointer: &str) -> Vec<String> {
    let items = config.pointer(pointer).and_then(Value::as_array).into_iter().flatten();
    items.filter_map(|item| Some(item.as_str()?.to_owned())).collect()
}

pub fn start(config: &Value) -> Start {
    let line = [strings(config, "/config/Entrypoint"), strings(config, "/config/Cmd")].concat();
    let command = shlex::try_join(line.iter().map(String::as_str)).ok().filter(|command| !command.is_empty());
    let command = command.map(|command| match text(config, "/config/WorkingDir") {
        "" | "/" => command,
        directory => format!("cd {} && {command}", shlex::try_quote(directory).unwrap_or_default()),
    });
    let exposed = config.pointer("/config/ExposedPorts").and_then(Value::as_object).into_iter().flatten();
    let ports = exposed.filter_map(|(port, _)| port.trim_end_matches("/tcp").parse().ok());
    Start {
        command: command.filter(|command| command.len() <= MAX_COMMAND),
        user: Some(one_line(text(config, "/config/User"), 100)).filter(|user| !user.is_empty()),
        ports: ports.take(MAX_PORTS).collect(),
    }
}

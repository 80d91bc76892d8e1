//! Lists the resources, and finds the tool call that reads one.

use serde_json::{Map, Value, json};

use crate::server::call::extras::Resource;
use crate::server::oauth::scope::Scopes;

/// Stands for any text in the URI of a template.
const VARIABLE: &str = "{name}";

/// The resources, as `resources/list` or `resources/templates/list` shows them.
pub fn definitions(resources: &[Resource], scopes: Scopes, are_templates: bool) -> Value {
    let key = if are_templates { "uriTemplate" } else { "uri" };
    let definition = |Resource { uri, name, description, .. }: &Resource| json!({ key: uri, "name": name, "description": description, "mimeType": "application/json" });
    let is_shown = |resource: &&Resource| scopes.allows(resource.scope) && resource.argument.is_some() == are_templates;
    resources.iter().filter(is_shown).map(definition).collect()
}

/// The tool that reads a URI, and its arguments.
pub fn call_for(resources: &[Resource], uri: &str) -> Result<(&'static str, Map<String, Value>), String> {
    let call = |resource: &Resource| {
        let Some((before, after)) = resource.uri.split_once(VARIABLE) else {
            return (resource.uri == uri).then(|| (resource.tool, Map::new()));
        };
        let value = uri.strip_prefix(before)?.strip_suffix(after)?;
        Some((resource.tool, Map::from_iter([(resource.argument?.into(), value.into())])))
    };
    resources.iter().find_map(call).ok_or_else(|| {
        let uris: Vec<&str> = resources.iter().map(|resource| resource.uri).collect();
        format!("The resources are {}.", uris.join(" and "))
    })
}

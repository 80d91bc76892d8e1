//! Lists the prompts, and fills one in.

use serde_json::{Map, Value, json};

use crate::base::text::list;
use crate::server::call::extras::{Prompt, PromptArgument};
use crate::server::oauth::scope::Scopes;

/// The prompts, as `prompts/list` shows them.
pub fn definitions(prompts: &[Prompt], scopes: Scopes) -> Value {
    let argument = |PromptArgument { name, description, required }: &PromptArgument| json!({ "name": name, "description": description, "required": required });
    let definition = |prompt: &Prompt| {
        let arguments: Value = prompt.arguments.iter().map(argument).collect();
        json!({ "name": prompt.name, "title": prompt.title, "description": prompt.title, "arguments": arguments })
    };
    prompts.iter().filter(|prompt| scopes.allows(prompt.scope)).map(definition).collect()
}

/// A prompt's text, followed by a line for each given argument.
pub fn text(prompts: &[Prompt], name: &str, given: &Map<String, Value>) -> Result<String, String> {
    let unknown = || format!("The prompts are: {}.", list(prompts.iter().map(|prompt| prompt.name)));
    let prompt = prompts.iter().find(|prompt| prompt.name == name).ok_or_else(unknown)?;
    let mut text = format!("{}\n", prompt.text);
    for PromptArgument { name, required, .. } in prompt.arguments {
        match given.get(*name).and_then(Value::as_str).filter(|value| !value.is_empty()) {
            Some(value) => text += &format!("\n{name}: {value}"),
            None if *required => return Err(format!("`{name}` is missing.")),
            None => {}
        }
    }
    Ok(text)
}

//! A page's structure and controls, from its accessibility tree.

use std::collections::HashMap;

use serde_json::{Value, json};

use super::devtools::DevTools;
use crate::base::json::{text, unquoted};
use crate::base::text::{list, one_line};
use crate::protocol::error::Result;

const CONTROLS: &str = "button link textbox searchbox checkbox radio combobox listbox option slider spinbutton switch tab \
                        menuitem menuitemcheckbox menuitemradio treeitem DisclosureTriangle ColorWell Date DateTime InputTime";
/// Elements with these roles are listed with their content indented.
const STRUCTURE: &str = "heading main navigation banner contentinfo complementary search form dialog alertdialog alert \
                         status table row tablist menu radiogroup Iframe";
/// Elements with these roles are listed if they have a name.
const NAMED: &str = "image group region";
const STATES: [&str; 8] = ["checked", "pressed", "selected", "expanded", "disabled", "required", "readonly", "invalid"];
const MAX_FRAMES: usize = 10;
const MAX_OPTIONS: usize = 25;
const MAX_INDENT: usize = 8;

/// The controls that outlines have named. A number is never used again, so an old one cannot hit another control.
#[derive(Default)]
pub struct References {
    /// Each node's number.
    numbers: HashMap<u64, u64>,
    last: u64,
    /// Which of the tab's documents they are in.
    document: u64,
}

/// One frame's nodes, by their ids.
struct Tree {
    nodes: HashMap<String, Value>,
    root: String,
}

impl References {
    pub fn node(&self, number: u64, document: u64) -> Option<u64> {
        self.numbers.iter().find(|(_, other)| **other == number && document == self.document).map(|(node, _)| *node)
    }

    fn number(&mut self, node: u64, document: u64) -> u64 {
        if self.document != document {
            self.document = document;
            self.numbers.clear();
        }
        *self.numbers.entry(node).or_insert_with(|| {
            self.last += 1;
            self.last
        })
    }
}

pub async fn lines(browser: &mut DevTools, references: &mut References) -> Result<Vec<String>> {
    let mut trees = vec![Tree::of(browser, None).await?];
    let mut lines = Vec::new();
    let mut waiting: Vec<(usize, String, usize)> = trees.iter().map(|tree| (0, tree.root.clone(), 0)).collect();
    while let Some((frame, id, depth)) = waiting.pop() {
        let Some((tree, node)) = trees.get(frame).and_then(|tree| Some((tree, tree.nodes.get(&id)?))) else { continue };
        let role = if node.get("ignored") == Some(&true.into()) { "" } else { text(node, "/role/value") };
        let element = node.get("backendDOMNodeId").and_then(Value::as_u64);
        let is_control = is_one_of(role, CONTROLS) || is_editor(node);
        let is_listed = is_control
            || is_one_of(role, STRUCTURE)
            || (is_one_of(role, NAMED) && !text(node, "/name/value").is_empty());
        if is_listed {
            let number = match element {
                Some(element) if is_control => Some(references.number(element, browser.events.documents)),
                _ => None,
            };
            lines.push(format!("{}- {}", "  ".repeat(depth.min(MAX_INDENT)), tree.describe(node, role, number)));
        }
        let depth = depth + usize::from(is_listed);
        if role != "MenuListPopup" {
            waiting.extend(children(node).rev().map(|child| (frame, child.to_owned(), depth)));
        }
        if role == "Iframe" && trees.len() < MAX_FRAMES {
            // A frame may go at any time, and is then listed without its content.
            let described =
                browser.call("DOM.describeNode", json!({ "backendNodeId": element })).await.unwrap_or_default();
            if let Ok(tree) = Tree::of(browser, Some(text(&described, "/node/frameId"))).await {
                waiting.push((trees.len(), tree.root.clone(), depth));
                trees.push(tree);
            }
        }
    }
    Ok(lines)
}

impl Tree {
    async fn of(browser: &mut DevTools, frame: Option<&str>) -> Result<Self> {
        let params = frame.map_or(json!({}), |frame| json!({ "frameId": frame }));
        let mut answer = browser.call("Accessibility.getFullAXTree", params).await?;
        let root = text(&answer, "/nodes/0/nodeId").to_owned();
        let nodes = answer.get_mut("nodes").and_then(Value::as_array_mut).map(std::mem::take).unwrap_or_default();
        Ok(Self { nodes: nodes.into_iter().map(|node| (text(&node, "/nodeId").to_owned(), node)).collect(), root })
    }

    fn describe(&self, node: &Value, role: &str, number: Option<u64>) -> String {
        let quoted = |text: &str| format!("\"{}\"", one_line(text.trim(), 100));
        let mut parts =
            vec![if is_one_of(role, CONTROLS) || !is_editor(node) { role.to_lowercase() } else { "textbox".into() }];
        let name = match text(node, "/name/value") {
            // These are named by their text: that tells one row's controls from another's, and is all that an alert
            // has.
            "" if is_one_of(role, "row alert status") => self.below(node, "StaticText").join(" "),
            name => name.into(),
        };
        if !name.trim().is_empty() {
            parts.push(quoted(&name));
        }
        parts.extend(number.map(|number| format!("[e{number}]")));
        let value = node.pointer("/value/value").map(unquoted).filter(|value| !value.is_empty());
        parts.extend(value.map(|value| format!("value={}", quoted(&value))));
        let is_set = |state: &&str| property(node, state).is_some_and(|value| value != "false");
        parts.extend(STATES.into_iter().filter(is_set).map(String::from));
        if role == "link" {
            parts.extend(property(node, "url").map(|url| one_line(&url, 100)));
        }
        let options = if role == "combobox" { self.below(node, "option") } else { Vec::new() };
        if !options.is_empty() {
            parts.push(format!("options: {}", list(options.iter().map(|name| quoted(name)))));
        }
        parts.join(" ")
    }

    /// The names of the first nodes with this role below `node`.
    fn below<'a>(&'a self, node: &'a Value, role: &str) -> Vec<&'a str> {
        let mut waiting = vec![node];
        let mut names = Vec::new();
        while let Some(node) = waiting.pop() {
            if names.len() == MAX_OPTIONS {
                names.push("…");
                break;
            }
            if text(node, "/role/value") == role {
                names.push(text(node, "/name/value"));
            }
            waiting.extend(children(node).rev().filter_map(|child| self.nodes.get(child)));
        }
        names
    }
}

fn children(node: &Value) -> impl DoubleEndedIterator<Item = &str> {
    node.get("childIds").and_then(Value::as_array).into_iter().flatten().filter_map(Value::as_str)
}

fn property(node: &Value, name: &str) -> Option<String> {
    let properties = node.get("properties")?.as_array()?;
    properties.iter().find(|property| text(property, "/name") == name)?.pointer("/value/value").map(unquoted)
}

/// An element with `contenteditable` has no role of its own.
fn is_editor(node: &Value) -> bool {
    property(node, "editable").is_some_and(|how| how == "richtext")
        && property(node, "focusable").is_some_and(|it| it == "true")
}

fn is_one_of(role: &str, roles: &str) -> bool {
    roles.split_whitespace().any(|listed| listed == role)
}

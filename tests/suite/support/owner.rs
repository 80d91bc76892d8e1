//! The signed-in owner, without a browser.

use super::server::{Answer, send};
use super::*;

pub struct Owner<'a> {
    server: &'a Server,
    pub cookie: String,
}

impl Server {
    pub fn owner(&self) -> Owner<'_> {
        self.owner_with(PASSWORD)
    }

    pub fn owner_with(&self, password: &str) -> Owner<'_> {
        let signed_in = send(self.post("/admin/sign-in").form(&[("password", password)]));
        Owner { server: self, cookie: signed_in.header("set-cookie").split(';').next().unwrap().into() }
    }
}

impl Owner<'_> {
    pub fn html(&self, path: &str) -> String {
        send(self.server.get(path).header("cookie", &self.cookie)).text
    }

    /// The page's main part as text.
    pub fn text(&self, path: &str) -> String {
        text_of(self.html(path).split("<main").nth(1).unwrap().split("</main>").next().unwrap())
    }

    /// The text of each item of the page's lists.
    pub fn rows(&self, path: &str) -> Vec<String> {
        let rows = regex::Regex::new("(?s)<li[ >].*?</li>").unwrap();
        rows.find_iter(&self.html(path)).map(|row| text_of(row.as_str())).collect()
    }

    /// The target of the first link that has this text.
    #[track_caller]
    pub fn link(&self, path: &str, text: &str) -> String {
        let link = regex::Regex::new(&format!("href=\"([^\"]*)\">{text}<")).unwrap();
        link.captures(&self.html(path)).unwrap()[1].replace("&amp;", "&")
    }

    /// Returns the page that follows.
    #[track_caller]
    pub fn press(&self, action: &str, fields: &[(&str, &str)]) -> String {
        let answer = self.try_press(action, fields);
        assert_eq!(answer.status, 303, "{}", answer.text);
        answer.header("location").into()
    }

    pub fn try_press(&self, action: &str, fields: &[(&str, &str)]) -> Answer {
        self.submit(&format!("/admin/do/{action}"), fields)
    }

    pub fn submit(&self, path: &str, fields: &[(&str, &str)]) -> Answer {
        let page = self.html("/admin/clients");
        let token = page.split("name=\"token\" value=\"").nth(1).unwrap().split('"').next().unwrap();
        let request = self.server.post(path).header("cookie", &self.cookie);
        send(request.form(&[fields, &[("token", token)]].concat()))
    }
}

pub fn text_of(html: &str) -> String {
    let text = regex::Regex::new("<[^>]*>").unwrap().replace_all(html, " ");
    let text = text.replace("&quot;", "\"").replace("&lt;", "<").replace("&gt;", ">").replace("&amp;", "&");
    text.split_whitespace().collect::<Vec<_>>().join(" ")
}

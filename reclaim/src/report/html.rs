//! A page as HTML.

use super::page::Page;
use super::text;

pub fn render(page: &Page) -> String {
    maud::html! { pre { (text::render(page)) } }.into_string()
}

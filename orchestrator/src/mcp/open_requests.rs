//! Deciding which of a client's messages reach `rmcp`, which by itself starts a task for every one.

use std::collections::HashSet;

use rmcp::ErrorData;
use rmcp::model::{ClientJsonRpcMessage, ClientNotification, ClientRequest, JsonRpcMessage, RequestId};
use serde::Deserialize;
use serde_json::{Value, json};

use super::tools::is_tool;

const MAX_CALLS: usize = 16;

/// An `InputAction` says what to do with one line of input.
#[derive(Debug)]
pub enum InputAction {
    /// Pass this message to `rmcp`.
    Forward(Box<ClientJsonRpcMessage>),
    /// Send this error to the client.
    Refuse(Value),
    Ignore,
}

impl InputAction {
    /// Refuses a message. `id` is null if the message has none that can be read.
    pub fn refuse(id: &Value, error: ErrorData) -> InputAction {
        InputAction::Refuse(json!({"jsonrpc": "2.0", "id": id, "error": error}))
    }
}

/// `OpenRequests` are the requests that `rmcp` has and has not answered.
///
/// Tool calls run side by side, up to a limit. Any other request is answered at once, and no more input is read
/// until it has been. So those answers keep their order, and a client that reads nothing cannot fill the memory.
#[derive(Debug, Default)]
pub struct OpenRequests {
    tool_calls: HashSet<RequestId>,
    other: Option<RequestId>,
}

impl OpenRequests {
    /// Returns whether the next line of input may be read.
    pub fn accepts_input(&self) -> bool {
        self.other.is_none()
    }

    /// Notes that the request with this id has been answered.
    pub fn close(&mut self, id: &RequestId) {
        self.tool_calls.remove(id);
        self.other.take_if(|other| other == id);
    }

    /// Decides about one line of input, and counts it as open if it is a request that is forwarded.
    pub fn admit(&mut self, line: &[u8]) -> InputAction {
        let mut json = match serde_json::from_slice(line) {
            Ok(object @ Value::Object(_)) => object,
            Ok(_) => return invalid_request(&Value::Null, "send one JSON object a line"),
            Err(_) if line.trim_ascii().is_empty() => return InputAction::Ignore,
            Err(error) => {
                let error = ErrorData::parse_error(format!("this is not JSON: {error}"), None);
                return InputAction::refuse(&Value::Null, error);
            }
        };
        // Some clients send null for "no arguments", which `rmcp` would refuse.
        if let Some(Value::Object(params)) = json.get_mut("params") {
            params.retain(|_, value| !value.is_null());
        }
        let id = json["id"].clone();
        let has_method = json["method"].is_string();
        // This server sends no requests, so it has no use for a response.
        if !has_method && (json.get("result").is_some() || json.get("error").is_some()) {
            return InputAction::Ignore;
        }
        match ClientJsonRpcMessage::deserialize(json) {
            Ok(JsonRpcMessage::Request(request)) => match self.open(&request.id, &request.request) {
                Ok(()) => InputAction::Forward(Box::new(JsonRpcMessage::Request(request))),
                Err(error) => InputAction::refuse(&id, error),
            },
            Ok(JsonRpcMessage::Notification(notification)) if self.cancel(&notification.notification) => {
                InputAction::Forward(Box::new(JsonRpcMessage::Notification(notification)))
            }
            // A notification gets no answer, even if it is malformed.
            _ if has_method && id.is_null() => InputAction::Ignore,
            _ => invalid_request(&id, "a request needs a method, and a string or a number as its id"),
        }
    }

    fn open(&mut self, id: &RequestId, request: &ClientRequest) -> Result<(), ErrorData> {
        if self.tool_calls.contains(id) {
            return Err(ErrorData::invalid_request("a call with this id is in progress; use a new id", None));
        }
        if !matches!(request, ClientRequest::CallToolRequest(call) if is_tool(&call.params.name)) {
            self.other = Some(id.clone());
        } else if self.tool_calls.len() < MAX_CALLS {
            self.tool_calls.insert(id.clone());
        } else {
            return Err(ErrorData::internal_error(
                "16 calls are in progress; wait for one, or cancel it",
                None,
            ));
        }
        Ok(())
    }

    /// Returns whether `notification` cancels an open call, which will then get no answer.
    fn cancel(&mut self, notification: &ClientNotification) -> bool {
        let ClientNotification::CancelledNotification(cancelled) = notification else { return false };
        cancelled.params.request_id.as_ref().is_some_and(|id| self.tool_calls.remove(id))
    }
}

fn invalid_request(id: &Value, message: &'static str) -> InputAction {
    InputAction::refuse(id, ErrorData::invalid_request(message, None))
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Returns the code of the error with which `message` is refused, or `None` if it is forwarded.
    fn refusal(requests: &mut OpenRequests, mut message: Value) -> Option<i64> {
        message["jsonrpc"] = "2.0".into();
        match requests.admit(message.to_string().as_bytes()) {
            InputAction::Forward(_) => None,
            InputAction::Refuse(response) => response["error"]["code"].as_i64(),
            InputAction::Ignore => panic!("{message} was ignored"),
        }
    }

    fn call(id: usize) -> Value {
        json!({"id": id, "method": "tools/call", "params": {"name": "list_files", "arguments": null}})
    }

    #[test]
    fn calls_are_bounded_and_an_answer_or_a_cancellation_makes_room() {
        let mut requests = OpenRequests::default();
        for id in 0..MAX_CALLS {
            assert_eq!(refusal(&mut requests, call(id)), None);
        }
        assert_eq!(refusal(&mut requests, call(0)), Some(-32600));
        assert_eq!(refusal(&mut requests, call(100)), Some(-32603));
        requests.close(&RequestId::Number(0));
        assert_eq!(refusal(&mut requests, call(100)), None);
        let cancel = json!({"method": "notifications/cancelled", "params": {"requestId": 1}});
        assert_eq!(refusal(&mut requests, cancel), None);
        assert_eq!(refusal(&mut requests, call(101)), None);
        assert!(requests.accepts_input());
    }

    #[test]
    fn any_other_request_holds_up_the_input_until_it_is_answered() {
        let mut requests = OpenRequests::default();
        assert_eq!(refusal(&mut requests, json!({"id": 7, "method": "ping"})), None);
        assert!(!requests.accepts_input());
        requests.close(&RequestId::Number(7));
        assert!(requests.accepts_input());
    }
}

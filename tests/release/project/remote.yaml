protocol: http
connection:
  url: ${SHOP_URL}/chat
  headers: {Authorization: "Bearer ${SHOP_TOKEN}"}
  answer: $.reply.text
  tool_calls: $.steps

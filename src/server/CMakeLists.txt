find_package(Boost 1.81 CONFIG REQUIRED)

# The chat page becomes a string literal.
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS chat_page.html)
file(READ chat_page.html page)
file(CONFIGURE OUTPUT chat_page.inc CONTENT "R\"page(@page@)page\"\n" @ONLY)

tessera_library(server SOURCES http.cpp metrics.cpp server.cpp service.cpp USES tessera_protocol)
target_include_directories(tessera_server PRIVATE ${PROJECT_BINARY_DIR}/src)
target_link_libraries(tessera_server PRIVATE Boost::headers)

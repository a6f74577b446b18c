// A browser runs no module from a file:// address, or from a host that does not call it JavaScript.
// This plain script still runs then, and says what to do.

{
  const ADVICE = {
    file: [
      "This page cannot run from a file on disk. Copy its folder to a file host, or run this command in the folder and open http://localhost:8000.",
      "此页面不能直接从磁盘文件打开。请把整个文件夹上传到静态网站托管服务，或在该文件夹中运行下面的命令，然后打开 http://localhost:8000。",
      "python -m http.server --bind 127.0.0.1",
    ],
    host: [
      "The page's scripts did not load. Reload it. If that does not help, check that the whole folder is on the host, and that the host serves .js files as text/javascript.",
      "页面的脚本未能加载。请刷新重试；如果仍然不行，请确认整个文件夹都已上传，并且服务器以 text/javascript 类型提供 .js 文件。",
    ],
  };

  function advise([english, chinese, command]) {
    const main = document.createElement("main");
    main.setAttribute("role", "alert");
    main.appendChild(document.createElement("p")).textContent = navigator.language.startsWith("zh") ? chinese : english;
    if (command) main.appendChild(document.createElement("pre")).textContent = command;
    document.body.replaceChildren(main);
  }

  const whenParsed = (action) =>
    document.readyState === "loading" ? addEventListener("DOMContentLoaded", action) : action();

  if (location.protocol === "file:") whenParsed(() => advise(ADVICE.file));
  else addEventListener("error", ({ target }) => target.type === "module" && whenParsed(() => advise(ADVICE.host)), true);
}

import { cookies } from "next/headers";
import { redirect } from "next/navigation";

async function send(form) {
  "use server";
  (await cookies()).set("name", form.get("name"));
  redirect("/?sent");
}

export default async function Page() {
  return (
    <form action={send}>
      <h1>Hello, {(await cookies()).get("name")?.value}</h1>
      <label>
        Name <input name="name" />
      </label>
      <button>Send</button>
    </form>
  );
}
